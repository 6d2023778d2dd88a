"""The expert tensors of a GGUF file, which may be split into parts. They are mapped, never read whole."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gguf import GGUFReader, ReaderTensor

from moe_plugin.core.formats import FORMATS, Format
from moe_plugin.util.errors import PluginError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_EXPERTS = re.compile(r"blk\.\d+\.ffn_(gate|up|down|gate_up)_exps\.(?P<kind>\w+)")
_FORMAT_NAMES = {"F16": "fp16", "MXFP4": "gguf_mxfp4", "NVFP4": "gguf_nvfp4"}


class GgufError(PluginError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"moe-plugin: --moe-gguf {path} {problem}")

    def __reduce__(self) -> tuple[Any, ...]:
        return PluginError, self.args


@dataclass(frozen=True)
class GgufTensor:
    type_name: str
    shape: tuple[int, ...]  # in torch's order, counting weights
    data: torch.Tensor  # the same, but with rows of bytes

    @property
    def format(self) -> Format | None:
        return FORMATS.get(_FORMAT_NAMES.get(self.type_name, self.type_name.lower()))

    def floats(self) -> torch.Tensor | None:
        dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}.get(self.type_name)
        return None if dtype is None else self.data.view(dtype)


class GgufFile:
    """Everything that can be wrong with the file itself is found here, from its headers."""

    def __init__(self, path: Path) -> None:
        self.path, self.parts = path, _parts(path)
        readers = list(map(_open, self.parts))
        self._fields = readers[0].fields
        self.tensors = {tensor.name: _view(tensor) for reader in readers for tensor in reader.tensors}
        self._check_parts(readers)
        self._check_experts()

    def field(self, key: str, default: Any = None) -> Any:
        return self._fields[key].contents() if key in self._fields else default

    @property
    def description(self) -> str:
        return f"{self.field('general.name', 'unnamed')} ({self.field('general.architecture')})"

    @property
    def layer_counts(self) -> set[int]:
        """Counts them with and without those that predict further tokens. It is empty if the file does not say."""
        architecture = self.field("general.architecture")
        blocks = self.field(f"{architecture}.block_count")
        return set() if blocks is None else {blocks, blocks - self.field(f"{architecture}.nextn_predict_layers", 0)}

    def _check_parts(self, readers: list[GGUFReader]) -> None:
        count = self.field("split.count") or 1
        if count != len(readers):
            raise GgufError(
                self.path,
                f"is one of {count} parts. Keep them all together, named NAME-00001-of-{count:05}.gguf and so on.",
            )
        numbers = [reader.fields["split.no"].contents() if "split.no" in reader.fields else 0 for reader in readers]
        if numbers != list(range(count)) or len(self.tensors) != self.field("split.tensors.count", len(self.tensors)):
            raise GgufError(self.path, "has parts that do not belong together. Download them again.")

    def _check_experts(self) -> None:
        matches = [match for name in self.tensors if (match := _EXPERTS.fullmatch(name))]
        if not matches:
            raise GgufError(
                self.path, f"holds {self.description}, which has no routed experts. Choose the file of an MoE model."
            )
        for match in matches:
            name, kind, tensor = match[0], match["kind"], self.tensors[match[0]]
            weight = self.tensors.get(name.removesuffix(kind) + "weight")
            if kind == "weight":
                supported = tensor.format is not None
            else:
                # A scale on any other type stands for something that the engine may already apply.
                is_understood = kind in ("bias", "input_scale") or (
                    kind == "scale" and weight and weight.type_name == "NVFP4"
                )
                supported = bool(is_understood) and tensor.floats() is not None
            if not supported:
                raise GgufError(
                    self.path,
                    f"holds {name} as {tensor.type_name}, which is an unsupported type. "
                    "Choose another quantization, such as Q4_K.",
                )


def _parts(path: Path) -> list[Path]:
    if not path.is_file():
        raise GgufError(path, f"{'is a folder' if path.is_dir() else 'does not exist'}. Give the path of a .gguf file.")
    if not ((match := _PART.fullmatch(path.name)) and int(match["count"])):
        return [path]
    parts = [
        path.with_name(f"{match['stem']}-{index + 1:05}-of-{match['count']}.gguf")
        for index in range(int(match["count"]))
    ]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise GgufError(path, f"has a missing part: {', '.join(missing)}. Download it into the same folder.")
    return parts


def _open(path: Path) -> GGUFReader:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if not b"GGUF".startswith(magic):
            raise GgufError(
                path, "is not a GGUF file. If it came from git, it may be an LFS pointer: download the real one."
            )
        reader = GGUFReader(path)
    except OSError as error:
        raise GgufError(path, f"cannot be read ({error.strerror}). Check its permissions.") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error):
            raise GgufError(
                path, f"has an unsupported type ({error}). Choose one of llama.cpp's own quantizations."
            ) from error
        raise GgufError(path, f"is truncated or damaged ({error}). Download it again.") from error
    if reader.byte_order != "I":
        raise GgufError(path, "is big-endian. Convert it with gguf-convert-endian.")
    return reader


def _view(tensor: ReaderTensor) -> GgufTensor:
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        data = torch.from_numpy(tensor.data.view("uint8"))
    return GgufTensor(tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist())), data)
