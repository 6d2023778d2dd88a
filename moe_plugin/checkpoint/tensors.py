"""Which tensors a checkpoint's safetensors files hold, and which copy counts where several files hold one."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub
import torch
from safetensors import safe_open

from moe_plugin.checkpoint import safetensors_header, weight_files
from moe_plugin.checkpoint.hub.file import HubError, HubFile
from moe_plugin.checkpoint.hub.published import fetch_into_cache
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.weight_files import SINGLE_FILE, UNINDEXED_MTP
from moe_plugin.util.log import log

_INDEXES = tuple(map(weight_files.index_name, weight_files.STEMS))


class CheckpointTensors:
    """The tensors in a checkpoint's files, as they are when it is first asked.

    A file that cannot be read is passed over, and left for the engine to report.
    """

    def __init__(self, location: Location) -> None:
        self._location = location

    @functools.cached_property
    def _folders(self) -> list[Path]:
        return self._location.folders()

    def names(self) -> Iterable[str]:
        """Return the names of all tensors, even if the engine has yet to download them, or none if they are unknown."""
        if self._files_by_tensor and self._has_every_file():
            return self._files_by_tensor.keys()
        return self._index.keys() or self._names_on_the_hub()

    @functools.cached_property
    def copies(self) -> dict[str, list[Path]]:
        """The files of each tensor that is in more than one."""
        return {name: paths for name, paths in self._files_by_tensor.items() if len(paths) > 1}

    def indexed_copy(self, name: str) -> torch.Tensor | None:
        """Return the copy in the file that the index assigns, or None if it assigns none of them."""
        path = self._index.get(name)
        return _read(path, name) if path in self.copies[name] else None

    def copies_differ(self, name: str) -> bool:
        """Return whether the copies of a tensor that is in several files differ in any bit."""
        first, *others = (_read(path, name) for path in self.copies[name])
        return not all(have_same_bits(first, other) for other in others)

    def _has_every_file(self) -> bool:
        """Return whether the files are known to be all. On the hub, only an index or a single file shows that."""
        if self._index:
            return all(path.is_file() for path in set(self._index.values()))
        is_one_file = any((folder / SINGLE_FILE).is_file() for folder in self._folders)
        return is_one_file or not self._location.commit()

    @functools.cached_property
    def _index(self) -> dict[str, Path]:
        """The file of each tensor. Weights may be in another of the folders than their index."""
        index: dict[str, Path] = {}
        for path in (folder / name for folder in self._folders for name in _INDEXES):
            files = weight_files.weight_map(path)
            with contextlib.suppress(OSError):  # of a name that no file can have
                paths = {file: self._find(file) for file in set(files.values())}
                index = {name: paths[file] for name, file in files.items()} | index
        return index

    def _find(self, file: str) -> Path:
        """Return a file's path in the first folder that has it, or else in the first folder."""
        return weight_files.first_in(self._folders, file) or self._folders[0] / file

    @functools.cached_property
    def _files_by_tensor(self) -> dict[str, list[Path]]:
        """The files that hold each tensor, by their own headers."""
        if self._index:
            paths = {*self._index.values(), self._find(UNINDEXED_MTP)}
        else:
            paths = {self._find(path.name) for folder in self._folders for path in folder.glob("*.safetensors")}
        files = defaultdict(list)
        for path in sorted(paths):
            for name in weight_files.tensors_in(path):
                files[name].append(path)
        return dict(files)

    def _names_on_the_hub(self) -> Iterable[str]:
        location = self._location
        commit = location.commit()
        if not commit or hub.is_offline_mode():
            return ()
        try:
            return _fetch_names(location, commit)
        except (HubError, safetensors_header.DamagedHeaderError) as error:  # the engine will meet it too
            log.debug("the names of the tensors of %s are unknown: %r", location.name, error)
            return ()


def _fetch_names(location: Location, commit: str) -> Iterable[str]:
    """Return the names of a repository's tensors, from its index or else from the header of its one file."""
    index = fetch_into_cache(location, commit, _INDEXES[0])
    if index:
        return weight_files.weight_map(index).keys()
    file = HubFile.find(location.name, SINGLE_FILE, commit)
    if not file:
        return ()
    read = functools.partial(file.read, may_skip=True)
    return safetensors_header.parse(read, file.size).tensors.keys()


def _read(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, "pt", device="cpu") as file:
        return file.get_tensor(name)


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first.contiguous().view(-1).view(torch.uint8), second.contiguous().view(-1).view(torch.uint8))
