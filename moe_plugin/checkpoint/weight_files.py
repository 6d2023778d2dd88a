"""Finds the files of a checkpoint on this machine that its routed experts may be read from.

A file is left out only if it is known to hold none. So where the experts' names are unknown, every file counts.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_plugin.checkpoint import safetensors_header
from moe_plugin.checkpoint.names import experts_module, is_surely_routed, surely_routed_layer

STEMS = ("model", "consolidated")  # of the usual files, and of those in Mistral's own format
SINGLE_FILE = "model.safetensors"  # of a checkpoint that has no index
MODELOPT_CONFIG = "hf_quant_config.json"
UNINDEXED_MTP = "mtp.safetensors"  # some quantizers leave it out of the index, and SGLang reads it all the same
_PICKLES = (".bin", ".pt")
_PICKLED_WEIGHTS = ("pytorch_model", "model", "consolidated")


@dataclass(frozen=True)
class Index:
    """What a checkpoint's index says of its routed experts."""

    path: Path
    files: frozenset[str]  # the names of those that hold them
    digest: str  # of which tensor is in which


@dataclass(frozen=True)
class WeightFiles:
    """The files that a checkpoint's routed experts may be read from, and the indexes that list them."""

    paths: dict[str, Path]  # by name in the checkpoint, of those that are there
    indexes: dict[str, Index]  # by stem

    @property
    def is_whole(self) -> bool:
        """Whether there is a file, and every other that its index lists is there too."""
        stems = set(map(stem_of, self.paths))
        listed = (index.files for stem, index in self.indexes.items() if stem in stems)
        return bool(self.paths) and all(names <= self.paths.keys() for names in listed)


def index_name(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


def stem_of(name: str) -> str | None:
    """Return the stem of the index that would list a file, or None for a file that is not in safetensors."""
    if not name.endswith(".safetensors"):
        return None
    return "consolidated" if name.startswith("consolidated") else "model"


def find(folders: Sequence[Path]) -> WeightFiles:
    """Return the files in these folders. Of two with one name, the first counts."""
    indexes = {}
    for stem in STEMS:
        path = first_in(folders, index_name(stem))
        index = read_index(path) if path else None
        if index:
            indexes[stem] = index
    listed = {name for index in indexes.values() for name in index.files}
    found = {name: first_in(folders, name) for name in listed}
    paths = {name: path for name, path in found.items() if path}

    unlisted = {name: path for name, path in _top_level(folders, ".safetensors").items() if name not in listed}
    with_experts = {name: path for name, path in unlisted.items() if _has_known_experts(tensors_in(path))}
    paths |= with_experts
    if not paths:
        paths = _unless_indexed(unlisted, indexes)

    # An engine reads pickles if there is nothing else, or if --load-format says so.
    pickles = _top_level(folders, *_PICKLES)
    if paths or indexes:
        pickles = {name: path for name, path in pickles.items() if name.startswith(_PICKLED_WEIGHTS)}
    return WeightFiles(dict(sorted((paths | pickles).items())), indexes)


def _unless_indexed(files: dict[str, Path], indexes: dict[str, Index]) -> dict[str, Path]:
    """Return the files whose stem has no index. An index that omits a file says that the experts are elsewhere."""
    return {name: path for name, path in files.items() if stem_of(name) not in indexes}


def read_index(path: Path) -> Index | None:
    """Return what an index says of the routed experts, or of all tensors if it has no known name for those."""
    files = weight_map(path)
    if _has_known_experts(files):
        files = {name: file for name, file in files.items() if experts_module(name) and not _is_mtp_expert(name)}
    if not files:
        return None
    digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
    return Index(path, frozenset(files.values()), digest)


def holding_layer(files: WeightFiles, layer: int | None) -> list[Path]:
    """Return the files that hold a layer's experts, or all of them if that is not known, or none if some are gone."""
    if not files.is_whole:
        return []
    paths = files.paths.values()
    holders = [path for path in paths if layer is not None and layer in map(surely_routed_layer, tensors_in(path))]
    return holders or list(paths)


def moe_layers(folder: Path) -> set[int]:
    """Return the numbers of a checkpoint's layers that have routed experts, as far as its files tell."""
    names = [name for stem in STEMS for name in weight_map(folder / index_name(stem))]
    names = names or [name for path in _top_level([folder], ".safetensors").values() for name in tensors_in(path)]
    layers = {layer for layer in map(surely_routed_layer, names) if layer is not None}
    count = layer_count(read_object(folder / "config.json"))
    return layers if count is None else {layer for layer in layers if layer < count}


def layer_count(config: dict[str, Any]) -> int | None:
    """Return the number of a model's layers, without its MTP layers."""
    text_config = config.get("text_config")
    count = (text_config if isinstance(text_config, dict) else config).get("num_hidden_layers")
    return count if type(count) is int else None


def first_in(folders: Iterable[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def tensors_in(path: Path) -> list[str]:
    """Return the names of a safetensors file's tensors, or none if it cannot be read."""
    try:
        return list(safetensors_header.of_file(path).tensors)
    except (OSError, safetensors_header.DamagedHeaderError):
        return []


def weight_map(index: Path) -> dict[str, str]:
    """Return the file that an index gives each tensor, or nothing if it cannot be read."""
    files = read_object(index).get("weight_map")
    return {name: str(file) for name, file in files.items()} if isinstance(files, dict) else {}


def read_object(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if it cannot be read."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        values = json.loads(path.read_bytes())
        if isinstance(values, dict):
            return values
    return {}


def _top_level(folders: Sequence[Path], *suffixes: str) -> dict[str, Path]:
    """Return the files with these suffixes by name, but for hidden ones. Of two with one name, the first counts."""
    paths = (path for folder in reversed(folders) for suffix in suffixes for path in folder.glob(f"*{suffix}"))
    return {path.name: path for path in paths if path.is_file() and not path.name.startswith(".")}


def _has_known_experts(tensors: Iterable[str]) -> bool:
    """Return whether any of these is a known name of the model's own routed experts."""
    return any(surely_routed_layer(name) is not None for name in tensors)


def _is_mtp_expert(name: str) -> bool:
    """Return whether a tensor is a routed expert's under `mtp`."""
    return is_surely_routed(name) and surely_routed_layer(name) is None
