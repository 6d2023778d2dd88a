"""Reads the first rows of the tensors of the checkpoint beside a GGUF file, from a disk or by HTTP ranges."""

import functools
import json
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
import torch

from moe_plugin.checkpoint import safetensors_header
from moe_plugin.checkpoint.hub import views
from moe_plugin.checkpoint.hub.file import HubError, HubFile, if_there
from moe_plugin.checkpoint.location import Location

_WHOLE_FILES = ("model.safetensors", "consolidated.safetensors")  # the second is in Mistral's own format
_INDEX = ".index.json"
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class UnreadableError(Exception):
    """The checkpoint's weights cannot be read. The text says why."""


class OriginalTensors(ABC):
    """A checkpoint's tensors, by name. Several threads may read at once."""

    names: Collection[str]

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def dtype(self, name: str) -> torch.dtype | None:
        """Return the type of a tensor's elements, or None if it is one that no weight has."""

    @abstractmethod
    def first_rows(self, name: str, count: int) -> torch.Tensor:
        """Return a tensor as it is stored, cut to that length in its first dimension."""


def find(location: Location, may_fetch: bool) -> OriginalTensors:
    """Return the weights that an engine reads for this model. With `may_fetch`, they may still be on the hub."""
    folders = list(_folders(location))
    commit = location.commit()
    try:
        for folder in folders:
            original = _whole_in(folder)
            if original:
                return original
        if may_fetch and commit and not hub.is_offline_mode():
            return _on_hub(location.name, commit)
        for folder in folders:
            original = _any_in(folder)
            if original:
                return original
    except (OSError, ValueError) as error:
        raise UnreadableError(f"cannot be read ({error})") from error
    raise UnreadableError("has no weights on this machine")


def _folders(location: Location) -> Iterator[Path]:
    """Yield the folders that an engine reads, and then those that lack the routed experts."""
    yield from location.folders()
    commit = location.commit()
    if commit:
        yield from sorted(location.cache.glob(f"{views.FOLDER}/{commit}/*/"))


def _whole_in(folder: Path) -> OriginalTensors | None:
    """Return a folder's weights if they have one of the usual names and every file is there."""
    for name in _WHOLE_FILES:
        index = folder / f"{name}{_INDEX}"
        if index.is_file():
            files = _weight_map(index)
            if files and all((folder / file).is_file() for file in set(files.values())):
                return _Safetensors.indexed(files, lambda file: _LocalFile(folder / file))
        if (folder / name).is_file():
            return _Safetensors.of([_LazyFile(functools.partial(_LocalFile, folder / name))])
    return None


def _any_in(folder: Path) -> OriginalTensors | None:
    """Return a folder's weights under whatever names they have, as the engines do where there is no index."""
    paths = [path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith(("adapter", "."))]
    if paths:
        return _Safetensors.of([_LazyFile(functools.partial(_LocalFile, path)) for path in paths])
    pickles = sorted([*folder.glob("pytorch_model*.bin"), *folder.glob("*.pt")])
    return _Pickles(pickles) if pickles else None


def _on_hub(repository: str, commit: str) -> OriginalTensors:
    """Return a repository's weights, to be read by HTTP ranges."""

    def remote(name: str) -> HubFile:
        file = HubFile.find(repository, name, commit)
        if not file:
            raise UnreadableError(f"has no {name}")
        return file

    for name in _WHOLE_FILES:
        try:
            index = if_there(functools.partial(hub.hf_hub_download, repository, f"{name}{_INDEX}", revision=commit))
            if index:
                return _Safetensors.indexed(_weight_map(Path(str(index))), remote)
            if HubFile.find(repository, name, commit):
                return _Safetensors.of([_LazyFile(functools.partial(remote, name))])
        except HubError as error:
            raise UnreadableError(str(error)) from error
    raise UnreadableError("has no weights in safetensors")


def _weight_map(index: Path) -> dict[str, str]:
    """Return the file that an index gives each tensor. It raises if the index is no JSON."""
    values = json.loads(index.read_bytes())
    files = values.get("weight_map") if isinstance(values, dict) else None
    return {name: str(file) for name, file in files.items()} if isinstance(files, dict) else {}


class _LocalFile:
    """A file on this machine, read as a HubFile is."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = path.stat().st_size

    def read(self, start: int, stop: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


class _Entry(NamedTuple):
    """What a header says of a tensor."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]
    offset: int  # from the end of the header


class _LazyFile:
    """One safetensors file, which is not opened until one of its tensors is wanted."""

    def __init__(self, open_file: Callable[[], _LocalFile | HubFile]) -> None:
        self._open_file = open_file
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] | None = None
        self._failure: UnreadableError | None = None  # so that no other thread waits for a silent hub again

    def entries(self) -> dict[str, _Entry]:
        with self._lock:
            if self._failure:
                raise self._failure
            if self._entries is None:
                try:
                    self._entries = self._read_header()
                except UnreadableError as error:
                    self._failure = error
                    raise
            return self._entries

    def _read_header(self) -> dict[str, _Entry]:
        try:
            self._file = self._open_file()
            header = safetensors_header.parse(self._file.read, self._file.size)
            self._data_start = header.data_start
            return {
                name: _Entry(_DTYPES.get(entry["dtype"]), tuple(map(int, entry["shape"])), entry["data_offsets"][0])
                for name, entry in header.tensors.items()
            }
        except HubError as error:
            raise UnreadableError(str(error)) from error
        except (safetensors_header.DamagedHeaderError, OSError, ValueError, TypeError, LookupError) as error:
            raise UnreadableError(f"has a safetensors file that cannot be read ({error})") from error

    def read(self, offset: int, size: int) -> bytes:
        """Return bytes of the tensors' data. `entries` must have been called."""
        start = self._data_start + offset
        try:
            data = self._file.read(start, start + size)
        except (HubError, OSError) as error:
            raise UnreadableError(f"cannot be read ({error})") from error
        if len(data) != size:
            raise UnreadableError("has a safetensors file that ends too soon")
        return data


class _Safetensors(OriginalTensors):
    """Weights in safetensors files. `files` has the file of each tensor."""

    def __init__(self, files: Mapping[str, _LazyFile]) -> None:
        self._files = files
        self.names = files.keys()

    @classmethod
    def of(cls, files: list[_LazyFile]) -> OriginalTensors:
        return cls({name: file for file in files for name in file.entries()})

    @classmethod
    def indexed(
        cls, weight_map: Mapping[str, str], open_file: Callable[[str], _LocalFile | HubFile]
    ) -> OriginalTensors:
        files = {file: _LazyFile(functools.partial(open_file, file)) for file in set(weight_map.values())}
        return cls({name: files[file] for name, file in weight_map.items()})

    def _entry(self, name: str) -> _Entry:
        """Return a tensor's entry. One that its file lacks has no type and no elements."""
        return self._files[name].entries().get(name, _Entry(None, (0,), 0))

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entry(name).shape

    def dtype(self, name: str) -> torch.dtype | None:
        return self._entry(name).dtype

    def first_rows(self, name: str, count: int) -> torch.Tensor:
        dtype, shape, offset = self._entry(name)
        assert dtype
        shape = (min(count, shape[0]), *shape[1:]) if shape else ()
        data = self._files[name].read(offset, math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


class _Pickles(OriginalTensors):
    """Weights in PyTorch's own files, which are mapped and not read."""

    def __init__(self, paths: list[Path]) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        for path in paths:
            try:
                loaded = torch.load(path, map_location="cpu", mmap=True, weights_only=True).items()
            except Exception as error:  # a pickle can fail in any way
                raise UnreadableError(f"has {path.name}, which cannot be mapped ({type(error).__name__})") from error
            self._tensors |= {name: value for name, value in loaded if isinstance(value, torch.Tensor)}
        self.names = self._tensors.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def dtype(self, name: str) -> torch.dtype | None:
        return self._tensors[name].dtype

    def first_rows(self, name: str, count: int) -> torch.Tensor:
        tensor = self._tensors[name].detach()
        return tensor[:count] if tensor.dim() else tensor
