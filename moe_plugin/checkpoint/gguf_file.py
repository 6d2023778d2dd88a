"""A GGUF file of experts, which may be split into parts. Its headers are checked, and its tensors mapped on demand."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from moe_plugin.checkpoint import gguf_types
from moe_plugin.checkpoint.gguf_header import Header, HeaderError, TensorEntry, damaged, read_header
from moe_plugin.core.formats import Format
from moe_plugin.util.errors import PluginError

BLOCK = re.compile(r"blk\.([0-9]{1,18})\.(.+)")
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_EXPERTS = re.compile(r"blk\.(?P<block>[0-9]{1,18})\.ffn_(?P<projection>gate|up|down|gate_up)_exps\.(?P<kind>\w+)")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOST_BLOCKS = 10_000


class GgufError(PluginError):
    def __init__(self, name: Path | str, problem: str) -> None:
        super().__init__(f"moe-plugin: --moe-gguf {name} {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        return PluginError, self.args


@dataclass(frozen=True)
class GgufTensor:
    entry: TensorEntry
    part: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def type_name(self) -> str:
        return gguf_types.type_name(self.entry.type_id)

    @property
    def format(self) -> Format | None:
        return gguf_types.format_of(self.type_name)

    @property
    def nbytes(self) -> int:
        """Of a tensor that has a format, or holds floats."""
        if dtype := _FLOATS.get(self.type_name):
            return math.prod(self.shape) * dtype.itemsize
        assert self.format
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


class GgufIndex:
    """What the headers say. Everything that can be wrong with the file itself is found here.

    Only the tensors of experts are judged, since no other is read.
    """

    def __init__(self, name: str, headers: Sequence[Header]) -> None:
        self.name, self._headers = name, headers
        self.tensors = {
            entry.name: GgufTensor(entry, part) for part, header in enumerate(headers) for entry in header.tensors
        }
        self._check_parts()
        self._check_blocks()
        blocks = {int(match["block"]) for match in map(_EXPERTS.fullmatch, self.tensors) if match}
        if not blocks:
            raise self.error(f"holds {self.description}, which has no routed experts. Choose the file of an MoE model.")
        if any(key.startswith("prism.hadamard.") for key in headers[0].fields):
            raise self.error("has rotated weights, which only PrismML's fork can run. Choose another file.")
        self.check_experts(lambda block: block < min(self.layer_counts, default=math.inf))

    def error(self, problem: str) -> GgufError:
        return GgufError(self.name, problem)

    def field(self, key: str, default: Any = None) -> Any:
        return self._headers[0].fields.get(key, default)

    def _count(self, key: str, default: int) -> int:
        if type(value := self.field(key, default)) is not int or value < 0:
            raise self.error(str(damaged(f"{key} is {value!r:.40}, not a count")))
        return value

    @property
    def architecture(self) -> str:
        return str(self.field("general.architecture"))

    @property
    def description(self) -> str:
        return f"{self.field('general.name', 'unnamed')} ({self.architecture})"

    @property
    def layer_counts(self) -> set[int]:
        """Counts them with and without those that predict further tokens. It is empty if the file does not say."""
        blocks = self._count(f"{self.architecture}.block_count", 0)
        return {
            count
            for count in (blocks, blocks - self._count(f"{self.architecture}.nextn_predict_layers", 0))
            if count > 0
        }

    @property
    def holds_the_routers_scale(self) -> bool:
        """Gemma's router scales each expert. Converters move that factor into the scale of down, whatever the type."""
        return "gemma" in self.architecture

    def _check_parts(self) -> None:
        if (count := self._count("split.count", 1) or 1) != len(self._headers):
            raise self.error(
                f"is one of {count} parts. Keep them all together, named NAME-00001-of-{count:05}.gguf and so on."
            )
        numbers = [header.fields.get("split.no", 0) for header in self._headers]
        if numbers != list(range(count)) or len(self.tensors) != self.field("split.tensors.count", len(self.tensors)):
            raise self.error("has parts that do not belong together. Download them again.")
        if len(self.tensors) != sum(len(header.tensors) for header in self._headers):
            raise self.error(str(damaged("two of its tensors have one name")))

    def _check_blocks(self) -> None:
        counts = [*self.layer_counts, *(int(match[1]) + 1 for match in map(BLOCK.fullmatch, self.tensors) if match)]
        if max(counts, default=0) > _MOST_BLOCKS:
            raise self.error(str(damaged(f"it claims {max(counts)} layers")))

    def check_experts(self, is_read: Callable[[int], bool]) -> None:
        for match in map(_EXPERTS.fullmatch, self.tensors):
            if match and is_read(int(match["block"])):
                if not self._is_supported(match):
                    raise self.error(
                        f"holds {match[0]} as {self.tensors[match[0]].type_name}, which is an unsupported type. "
                        "Choose another quantization, such as Q4_K."
                    )
                self._check_size(self.tensors[match[0]])

    def _is_supported(self, match: re.Match[str]) -> bool:
        kind, tensor = match["kind"], self.tensors[match[0]]
        if kind == "weight":
            return tensor.format is not None
        if kind == "scale":  # any other may stand for something that the engine applies too
            weights = (f"blk.{match['block']}.ffn_{each}_exps.weight" for each in (match["projection"], "gate_up"))
            weight = next(filter(None, map(self.tensors.get, weights)), None)
            is_nvfp4 = weight is not None and weight.type_name == "NVFP4"
            if not (is_nvfp4 or (self.holds_the_routers_scale and match["projection"] == "down")):
                return False
        return kind in ("scale", "bias", "input_scale") and tensor.type_name in _FLOATS

    def _check_size(self, tensor: GgufTensor) -> None:
        """Tensors follow each other with no gap but padding, so the room that one has shows its real type."""
        entry, format = tensor.entry, tensor.format
        if not entry.shape or 0 in entry.shape or (entry.name.endswith(".weight") and len(entry.shape) != 3):
            raise self.error(str(damaged(f"{entry.name} has the shape {list(entry.shape)}")))
        is_contested, spare = entry.type_id >= gguf_types.FIRST_CONTESTED_ID, entry.room - tensor.nbytes
        is_padding = spare < self._headers[tensor.part].alignment or (entry.is_last and not is_contested)
        if spare >= 0 and is_padding and not (format and entry.shape[-1] % format.unit_columns):
            return
        if entry.is_last and spare < 0:
            raise self.error(str(damaged(f"it ends within {entry.name}")))
        bits = 8 * entry.room / math.prod(entry.shape)
        raise self.error(
            f"holds {entry.name} as type {entry.type_id}, in rows of {entry.shape[-1]} at {bits:.4g} bits a weight, "
            f"which is not {tensor.type_name}. A fork of llama.cpp has given that number to a type of its own: "
            "choose another quantization, such as Q4_K."
        )


class GgufFile(GgufIndex):
    """One that is on this machine."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            problem = "is a folder" if path.is_dir() else "does not exist"
            raise GgufError(path, f"{problem}. Give the path of a .gguf file, or a name such as OWNER/REPO:Q4_K_M.")
        self.parts = [path.with_name(name) for name in part_names(path.name)]
        if missing := [part.name for part in self.parts if not part.is_file()]:
            raise GgufError(path, f"has a missing part: {', '.join(missing[:5])}. Download it into the same folder.")
        headers, self._maps = zip(*map(_open, self.parts), strict=True)
        super().__init__(str(path), headers)

    def rows(self, tensor: GgufTensor) -> torch.Tensor:
        """The tensor with rows of bytes. Nothing is read yet."""
        start = tensor.entry.start
        return self._maps[tensor.part][start : start + tensor.nbytes].view(*tensor.shape[:-1], -1)

    def floats(self, tensor: GgufTensor) -> torch.Tensor | None:
        dtype = _FLOATS.get(tensor.type_name)
        return self.rows(tensor).view(dtype) if dtype and 0 < tensor.nbytes <= tensor.entry.room else None


def part_names(name: str) -> list[str]:
    """Of all the parts that this is one of."""
    if not ((match := _PART.fullmatch(name)) and int(match["count"])):
        return [name]
    return [f"{match['stem']}-{index + 1:05}-of-{match['count']}.gguf" for index in range(int(match["count"]))]


def _open(path: Path) -> tuple[Header, torch.Tensor]:
    try:
        data = np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
        header = read_header(lambda start, stop: data[start:stop].tobytes(), len(data))
    except OSError as error:
        raise GgufError(path, f"cannot be read ({error.strerror}). Check its permissions.") from error
    except HeaderError as error:
        raise GgufError(path, str(error)) from None
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        return header, torch.from_numpy(data)
