"""A GGUF file of experts, which may be split into parts. Its headers are checked, and its tensors mapped on demand."""

import contextlib
import functools
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from errno import EACCES, EMFILE
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from moe_plugin.checkpoint.gguf import names as gguf_names
from moe_plugin.checkpoint.gguf import types as gguf_types
from moe_plugin.checkpoint.gguf.header import (
    Header,
    HeaderError,
    Read,
    TensorEntry,
    TruncatedError,
    malformed,
    read_header,
)
from moe_plugin.core.formats import Format, Interleaving
from moe_plugin.util.errors import PluginError

BLOCK = re.compile(r"blk\.([0-9]{1,18})\.(.+)")
EXPERTS = re.compile(r"blk\.(?P<block>[0-9]{1,18})\.ffn_(?P<projection>gate|up|down|gate_up)_exps\.(?P<kind>\w+)")
_ONE_EXPERT = re.compile(r"blk\.[0-9]+\.ffn_(gate|up|down)\.[0-9]+\.weight")
_GPT_OSS = re.compile(r"gpt.?oss|openai.?moe")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MOST_BLOCKS = 10_000
_REMEDIES = {EACCES: "Check its permissions.", EMFILE: "Raise `ulimit -n`, or join its parts with llama-gguf-split."}


class GgufError(PluginError):
    """A GGUF file cannot be used. The problem's text follows the file's name."""

    PREFIX = "moe-plugin: --moe-gguf "

    def __init__(self, name: Path | str, problem: str) -> None:
        super().__init__(f"{self.PREFIX}{name} {problem}")
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return PluginError, self.args


class NoExpertsError(GgufError):
    """The file is sound, but is of a dense model, a draft or a vision encoder."""


@dataclass(frozen=True)
class GgufTensor:
    """A tensor's entry in a header, and the number of the part that holds it."""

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
        """The format that its type is served in, or None if there is none. It describes plain rows."""
        return gguf_types.format_of(self.type_name)

    @property
    def interleaving(self) -> Interleaving | None:
        """How its rows are interleaved in the file, or None if they are plain."""
        return gguf_types.interleaving_of(self.type_name)

    @property
    def dtype(self) -> torch.dtype | None:
        """The type of its numbers, if they are floats of 16 bits or more."""
        return _FLOATS.get(self.type_name)

    @property
    def nbytes(self) -> int:
        """Its size in the file. It must have a format, or hold floats."""
        if self.dtype:
            return math.prod(self.shape) * self.dtype.itemsize
        assert self.format
        return math.prod(self.shape[:-1]) * self.format.row_bytes(self.shape[-1])


class GgufIndex:
    """What the headers of a file's parts say. Everything that can be wrong with the file itself is found here.

    Only the tensors of experts are judged here, since no other need be served. `reads` has a function for each part.
    """

    def __init__(self, name: str, headers: Sequence[Header], reads: Sequence[Read] = ()) -> None:
        self.name = name
        self._headers = headers
        self._reads = reads
        self.tensors = {
            entry.name: GgufTensor(entry, part) for part, header in enumerate(headers) for entry in header.tensors
        }
        self._check_parts()
        self._check_blocks()
        self._check_layout()
        self.check_experts(self.is_models_layer)

    def error(self, problem: str) -> GgufError:
        return GgufError(self.name, problem)

    def field(self, key: str, default: Any = None) -> Any:
        """Return a value of the file's metadata, which its first part holds."""
        return self._headers[0].fields.get(key, default)

    def _count(self, key: str, default: int) -> int:
        """Return a value of the metadata that must be a count."""
        value = self.field(key, default)
        if type(value) is not int or value < 0:
            raise self.error(str(malformed(f"{key} is {value!r:.40}, not a count")))
        return value

    @property
    def architecture(self) -> str:
        return str(self.field("general.architecture"))

    @property
    def description(self) -> str:
        return f"{self.field('general.name', 'unnamed')} ({self.architecture})"

    @property
    def layer_counts(self) -> set[int]:
        """The number of layers, with and without the MTP layers. It is empty if the file does not say."""
        blocks = self._count(f"{self.architecture}.block_count", 0)
        mtp_layers = self._count(f"{self.architecture}.nextn_predict_layers", 0)
        return {count for count in (blocks, blocks - mtp_layers) if count > 0}

    @property
    def mtp_blocks(self) -> range:
        """The blocks of the layers for multi-token prediction, which follow the model's own."""
        return range(min(self.layer_counts, default=0), max(self.layer_counts, default=0))

    def is_models_layer(self, block: int) -> bool:
        """Return whether a block is one of the model's own layers, and not an MTP layer."""
        return block < min(self.layer_counts, default=math.inf)

    def can_decode(self, tensor: GgufTensor) -> bool:
        """Return whether a tensor's type is known, and its size agrees with that type."""
        if not (tensor.dtype or tensor.format) or not tensor.shape or 0 in tensor.shape:
            return False
        if tensor.interleaving and not (len(tensor.shape) > 1 and tensor.interleaving.fits(*tensor.shape[-2:])):
            return False
        entry = tensor.entry
        spare = entry.available_bytes - tensor.nbytes
        is_contested = entry.type_id >= gguf_types.FIRST_CONTESTED_ID
        is_padding = spare < self._headers[tensor.part].alignment or (entry.is_last and not is_contested)
        has_whole_blocks = not tensor.format or entry.shape[-1] % tensor.format.unit_columns == 0
        return spare >= 0 and is_padding and has_whole_blocks

    def first_rows(self, tensor: GgufTensor, count: int) -> torch.Tensor:
        """Read and decode up to that many rows of a tensor that can be decoded. They are returned in float64."""
        rows = math.prod(tensor.shape[:-1])
        count = min(count, rows)
        interleaving = tensor.interleaving
        rows_read = count + -count % interleaving.rows if interleaving else count
        start = tensor.entry.start
        data = self._reads[tensor.part](start, start + tensor.nbytes // rows * rows_read)
        stored = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(rows_read, -1)
        if interleaving:
            stored = interleaving.undo(stored)[:count]
        if tensor.dtype:
            return stored.view(tensor.dtype).double()
        assert tensor.format
        return tensor.format.decode(stored)

    def values(self, tensor: GgufTensor) -> torch.Tensor:
        """Read and decode the whole of a small tensor."""
        return self.first_rows(tensor, math.prod(tensor.shape[:-1])).view(tensor.shape)

    @property
    def holds_the_routers_scale(self) -> bool:
        """Whether the scale of down includes the factor that the router gives each expert.

        Gemma's router has such factors, and converters move them there, whatever the type.
        """
        return "gemma" in self.architecture

    def _check_parts(self) -> None:
        count = self._count("split.count", 1) or 1
        if count != len(self._headers):
            raise self.error(
                f"is one of {count} parts. Keep them all together, named NAME-00001-of-{count:05}.gguf and so on."
            )
        numbers = [header.fields.get("split.no", 0) for header in self._headers]
        if numbers != list(range(count)) or len(self.tensors) != self.field("split.tensors.count", len(self.tensors)):
            raise self.error("has parts that do not belong together. Take them all from one upload or conversion.")
        if len(self.tensors) != sum(len(header.tensors) for header in self._headers):
            raise self.error(str(malformed("two of its tensors have one name")))

    def _check_blocks(self) -> None:
        counts = [*self.layer_counts, *(int(match[1]) + 1 for match in map(BLOCK.fullmatch, self.tensors) if match)]
        if max(counts, default=0) > _MOST_BLOCKS:
            raise self.error(str(malformed(f"it claims {max(counts)} layers")))

    def _check_layout(self) -> None:
        """Refuse a file that has no experts, or whose experts are arranged otherwise than llama.cpp has them."""
        name = next(filter(_ONE_EXPERT.fullmatch, self.tensors), None)
        if name:
            raise self.error(
                f"has a tensor for each expert, such as {name}, which is a layout that llama.cpp gave up in 2024. "
                "Choose a newer file, or convert the model again."
            )
        experts = list(filter(None, map(EXPERTS.fullmatch, self.tensors)))
        if not experts:
            problem = f"holds {self.description}, which has no routed experts. Choose the file of an MoE model."
            raise NoExpertsError(self.name, problem)
        if not any(self.is_models_layer(int(match["block"])) for match in experts):
            problem = f"holds only the draft layers (MTP) of {self.description}. Choose the model's own file."
            raise NoExpertsError(self.name, problem)
        if any(key.startswith("prism.hadamard.") for key in self._headers[0].fields):
            raise self.error("has rotated weights, which only PrismML's fork can run. Choose another file.")
        if _GPT_OSS.fullmatch(self.architecture) and any(match["projection"] == "gate_up" for match in experts):
            raise self.error(
                "has gpt-oss's gate and up in one tensor, as Ollama writes them. Their rows are interleaved there, "
                "and the order of MXFP4's codes depends on Ollama's release. Choose a file from llama.cpp's converter."
            )

    def check_experts(self, is_read: Callable[[int], bool]) -> None:
        """Raise unless the experts of the blocks that `is_read` accepts have supported types, and the right sizes."""
        for match in map(EXPERTS.fullmatch, self.tensors):
            if match and is_read(int(match["block"])):
                if not self._is_supported(match):
                    raise self.error(
                        f"holds {match[0]} as {self.tensors[match[0]].type_name}, which is an unsupported type. "
                        "Choose another quantization, such as Q4_K."
                    )
                self._check_size(self.tensors[match[0]])

    def _is_supported(self, match: re.Match[str]) -> bool:
        tensor = self.tensors[match[0]]
        if match["kind"] == "weight":
            return tensor.format is not None
        return match["kind"] in ("scale", "bias", "input_scale") and tensor.dtype is not None

    def _check_size(self, tensor: GgufTensor) -> None:
        """Raise unless a tensor's size agrees with its type.

        Tensors follow each other with no gap but padding, so the space that one has shows its real type.
        """
        entry = tensor.entry
        if not entry.shape or 0 in entry.shape or (entry.name.endswith(".weight") and len(entry.shape) != 3):
            raise self.error(str(malformed(f"{entry.name} has the shape {list(entry.shape)}")))
        if self.can_decode(tensor):
            return
        if entry.is_last and entry.available_bytes < tensor.nbytes:
            raise self.error(str(self._cut_short(tensor)))
        bits = 8 * entry.available_bytes / math.prod(entry.shape)
        raise self.error(
            f"holds {entry.name} as type {entry.type_id}, in rows of {entry.shape[-1]} at {bits:.4g} bits a weight, "
            f"which is not {tensor.type_name}. A fork of llama.cpp has given that number to a type of its own: "
            "choose another quantization, such as Q4_K."
        )

    def _cut_short(self, tensor: GgufTensor) -> TruncatedError:
        """Return the error for a part's last tensor, which is smaller than its type needs."""
        reason = f"it ends within {tensor.entry.name}"
        type_id = tensor.entry.type_id
        if type_id < gguf_types.FIRST_CONTESTED_ID:
            return TruncatedError(reason)
        remedy = f"If its checksum is the publisher's, a fork has given the number {type_id} to a type of its own."
        return TruncatedError(reason, remedy)


class GgufFile(GgufIndex):
    """A GGUF file on this machine. It may have more parts than a process may open, so few are kept open."""

    def __init__(self, path: Path) -> None:
        _require_whole_file(path)
        self.parts = [path.with_name(name) for name in gguf_names.part_names(path.name)]
        missing = [part.name for part in self.parts if not part.is_file()]
        if missing:
            raise GgufError(path, f"has a missing part: {', '.join(missing[:5])}. Download it into the same folder.")
        self._files = list(map(LocalPart, self.parts))
        headers = [file.header(part) for part, file in enumerate(self._files)]
        super().__init__(str(path), headers, [file.read for file in self._files])

    def rows(self, tensor: GgufTensor) -> torch.Tensor:
        """Return a tensor as plain rows of bytes. They are a mapping, or a copy if the file has them interleaved."""
        stored = self.stored_rows(tensor)
        return tensor.interleaving.undo(stored.flatten(0, -2)).view(stored.shape) if tensor.interleaving else stored

    def stored_rows(self, tensor: GgufTensor) -> torch.Tensor:
        """Return a mapping of a tensor's bytes, in rows that may be interleaved. Nothing is read yet."""
        start = tensor.entry.start
        return self._files[tensor.part].mapping[start : start + tensor.nbytes].view(*tensor.shape[:-1], -1)


class LocalPart:
    """One part on this machine. It is opened for each use, and must then still be the file that it was."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._status = path.stat()

    def header(self, part: int) -> Header:
        try:
            return read_header(self.read, self._status.st_size, part)
        except HeaderError as error:
            raise GgufError(self._path, str(error)) from None

    def read(self, start: int, stop: int) -> bytes:
        with self._opened() as file:
            file.seek(start)
            return file.read(stop - start)

    @functools.cached_property
    def mapping(self) -> torch.Tensor:
        with self._opened() as file, warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
            return torch.from_numpy(np.memmap(file, mode="r"))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                now = os.fstat(file.fileno())
                if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
                    raise GgufError(self._path, "changed while it was read. Try again once nothing writes to it.")
                yield file
        except OSError as error:
            remedy = _REMEDIES.get(error.errno or 0, "Check the drive that it is on.")
            raise GgufError(self._path, f"cannot be read ({error.strerror}). {remedy}") from error


def _require_whole_file(path: Path) -> None:
    """Raise unless the path is of a file, and not of one that has been cut into pieces."""
    whole = gguf_names.whole_of_piece(path.name)
    if whole or (not path.exists() and path.parent.is_dir()):
        whole = whole or path.name
        pieces = gguf_names.pieces_of(whole, (file.name for file in path.parent.glob("*")))
        if pieces:
            raise GgufError(path, gguf_names.advice_on_pieces(whole, pieces))
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise GgufError(path, f"{problem}. Give the path of a .gguf file, or a name such as OWNER/REPO:Q4_K_M.")
