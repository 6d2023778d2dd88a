"""Compares the dense tensors of a GGUF file with a checkpoint's, allowing for what llama.cpp's converter does.

Of a matrix, only the first rows are compared. Wherever the converter splits, joins or reorders heads, the first head
stays first, so that takes no knowledge of a family.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from moe_plugin.checkpoint.gguf import counterparts as gguf_counterparts
from moe_plugin.checkpoint.gguf import samples as gguf_samples
from moe_plugin.checkpoint.gguf.counterparts import Counterparts
from moe_plugin.checkpoint.gguf.file import GgufIndex, GgufTensor
from moe_plugin.checkpoint.gguf.original import OriginalTensors
from moe_plugin.checkpoint.gguf.samples import PLAIN_DTYPES, Sample, Sampler
from moe_plugin.checkpoint.rules.quantization import Quantization

ROUTER = "ffn_gate_inp"
ROUTER_WEIGHTS = 1 << 17  # a larger router's first rows stand for it

_VECTORS = re.compile(r"\w*norm(_[0-9])?\.weight|ffn_gate_inp\.(bias|scale)|exp_probs_b\.bias")
_MATRICES = re.compile(
    r"(attn_(q|k|v|qkv|output|out|q_a|q_b|kv_a_mqa|kv_b|v_b)|ffn_(gate|up|down)(_shexp)?|ffn_(latent|routed)_(up|down)"
    r"|ssm_(in|out)|token_embd|output)\.weight"
)
_ROTARY = ("attn_q", "attn_k", "attn_qkv")  # a head's halves may be interleaved, or the reverse
_OF_ANY_HEIGHT = ("attn_qkv", "attn_v_b", "token_embd", "output")  # they are joined, split, padded or cut
_ROWS = 8
_MOST_MATRICES = 256  # which bounds the requests of a plan
_THREADS = 16


@dataclass(frozen=True)
class Difference:
    """A tensor of the file that disagrees with the checkpoint's, with a sample of both."""

    name: str  # in the file
    original_name: str
    in_file: Sample
    in_original: Sample

    @property
    def is_router(self) -> bool:
        return self.name.endswith(f".{ROUTER}.weight")


@dataclass
class Findings:
    """Which of the tensors that were compared agree, and which differ."""

    agreeing: list[str] = field(default_factory=list)  # names in the file
    differences: list[Difference] = field(default_factory=list)  # within one layer


class Comparison:
    """Compares one GGUF file with one checkpoint."""

    def __init__(self, file: GgufIndex, original: OriginalTensors, quantization: Quantization) -> None:
        self._file = file
        self._original = original
        self._sampler = Sampler(original, quantization)
        self._counterparts = Counterparts(original.names)

    def run(self) -> Findings:
        """Compare layer after layer, until one differs. If the file has nothing dense, one expert of each stands in."""
        findings = self._compare(self._dense_tensors())
        if findings.agreeing or findings.differences:
            return findings
        return self._compare([[name] for name in self._candidates() if name.endswith(".ffn_up_exps.weight")])

    def _compare(self, layers: list[list[str]]) -> Findings:
        findings = Findings()
        with ThreadPoolExecutor(_THREADS) as executor:
            for in_layer in executor.map(self._compare_layer, layers):
                findings.agreeing += in_layer.agreeing
                if in_layer.differences:
                    findings.differences = in_layer.differences
                    executor.shutdown(cancel_futures=True)
                    break
        return findings

    def _candidates(self) -> Iterator[str]:
        """Yield the names of the file's tensors that can be compared with one of the checkpoint's."""
        for name, tensor in self._file.tensors.items():
            layer, kind, _ = gguf_counterparts.split(name)
            is_served = layer is None or self._file.is_models_layer(layer)
            is_kept = not gguf_counterparts.is_folded(self._file.architecture, kind)
            if is_served and is_kept and self._file.can_decode(tensor) and self._counterparts.of(name):
                yield name

    def _dense_tensors(self) -> list[list[str]]:
        """Return the tensors to compare, by layer. Layers with a router come first, since that shows the cause best."""
        small: dict[int | None, list[str]] = defaultdict(list)
        matrices: dict[int | None, list[str]] = defaultdict(list)
        with_router = set()
        for name in sorted(self._candidates()):
            layer, kind, suffix = gguf_counterparts.split(name)
            if (kind, suffix) == (ROUTER, "weight"):
                with_router.add(layer)
                small[layer].append(name)
            elif _VECTORS.fullmatch(f"{kind}.{suffix}"):
                small[layer].append(name)
            elif _MATRICES.fullmatch(f"{kind}.{suffix}"):
                matrices[layer].append(name)
        layers = sorted(small.keys() | matrices.keys(), key=lambda layer: (layer not in with_router, layer or 0))
        share = max(_MOST_MATRICES // max(len(layers), 1), 2)
        return [small[layer] + _in_turn(matrices[layer], share, turn) for turn, layer in enumerate(layers)]

    def _compare_layer(self, names: list[str]) -> Findings:
        """Compare these tensors of the file with their counterparts.

        Once a checkpoint's tensor agrees with one of the file's, it is no candidate for another.
        """
        findings = Findings()
        claimed = set()
        unmatched = []
        for name in sorted(names, key=lambda name: len(self._counterparts.of(name))):
            differences = []
            for original_name in self._counterparts.of(name):
                readings = [] if original_name in claimed else self._readings(name, original_name)
                if any(gguf_samples.agree(*samples) for samples in readings):
                    claimed.add(original_name)
                    findings.agreeing.append(name)
                    break
                if readings:
                    differences.append(Difference(name, original_name, *min(readings, key=_distance)))
            else:
                unmatched += differences
        findings.differences = [difference for difference in unmatched if difference.original_name not in claimed]
        return findings

    def _readings(self, name: str, original_name: str) -> list[tuple[Sample, Sample]]:
        """Return a pair of samples, the file's first, for each thing that the converter may have done.

        The list is empty if the shapes fit none of them.
        """
        _, kind, suffix = gguf_counterparts.split(name)
        tensor = self._file.tensors[name]
        if _VECTORS.fullmatch(f"{kind}.{suffix}"):
            return self._vector_readings(kind, tensor, original_name)
        return self._matrix_readings(kind, tensor, gguf_counterparts.module_of(original_name))

    def _vector_readings(self, kind: str, tensor: GgufTensor, original_name: str) -> list[tuple[Sample, Sample]]:
        size = math.prod(tensor.shape)
        is_plain = self._original.dtype(original_name) in PLAIN_DTYPES
        if not is_plain or math.prod(self._original.shape(original_name)) != size:
            return []
        sample = gguf_samples.from_file(self._file, tensor, size)
        in_file = Sample(sample.values.flatten(), sample.error)
        values = self._original.first_rows(original_name, size).double().flatten()
        if "norm" not in kind:
            return [(in_file, Sample(values))]
        # Some families keep a norm's weights less one, and the converter adds that.
        return [(in_file, Sample(values)), (in_file, Sample(values + 1, shift=1))]

    def _matrix_readings(self, kind: str, tensor: GgufTensor, module: str) -> list[tuple[Sample, Sample]]:
        """Return samples of a matrix in the file and in the original, for each way that it may have been converted."""
        shape = self._sampler.shape(module)
        if not shape or len(shape) != 2 or 0 in shape or len(tensor.shape) < 2 or shape[1] != tensor.shape[-1]:
            return []
        if shape[0] != tensor.shape[-2] and kind not in _OF_ANY_HEIGHT:
            return []
        count = _rows_to_compare(kind, shape[1])
        # kv_b has each head's rows for k and then those for v, and the file has them apart.
        skipped = shape[0] // tensor.shape[0] - tensor.shape[-2] if kind == "attn_v_b" else 0
        count = min(count, shape[0] - skipped, tensor.shape[-2])
        in_original = self._sampler.first_rows(module, skipped + count) if skipped >= 0 else None
        if not in_original:
            return []
        columns = min(in_original.values.shape[1], self._ordered_columns(kind, tensor))
        in_original = in_original.cut(slice(skipped, None), columns)
        in_file = gguf_samples.from_file(self._file, tensor, count).cut(slice(None), columns)
        readings = [(in_file, in_original)]
        if kind in _ROTARY and count > 1:
            even = slice(0, count // 2 * 2, 2)
            half = slice(count // 2)
            readings += [(in_file.cut(even), in_original.cut(half)), (in_file.cut(half), in_original.cut(even))]
        return readings

    def _ordered_columns(self, kind: str, tensor: GgufTensor) -> int:
        """Return how many of a matrix's first columns keep their place. Qwen3.5's value heads are reordered."""
        norm = self._file.tensors.get(tensor.entry.name.replace("ssm_out", "ssm_norm"))
        return norm.shape[-1] if kind == "ssm_out" and norm and norm.shape else tensor.shape[-1]


def _rows_to_compare(kind: str, columns: int) -> int:
    if kind == ROUTER:
        return max(ROUTER_WEIGHTS // columns, _ROWS)
    return 2 * _ROWS if kind in _ROTARY else _ROWS


def _in_turn(names: list[str], count: int, turn: int) -> list[str]:
    """Return up to that many of a layer's matrices, so that the layers take the kinds in turns."""
    if len(names) <= count:
        return names
    return [names[(turn * count + index) % len(names)] for index in range(count)]


def _distance(samples: tuple[Sample, Sample]) -> float:
    return gguf_samples.rms(samples[0].values - samples[1].values)
