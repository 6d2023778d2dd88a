"""Finds what --moe-gguf names: a path, or a repository on Hugging Face and a quantization, as in OWNER/REPO:Q4_K_M."""

import contextlib
import glob
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import huggingface_hub as hub

from moe_plugin.checkpoint.gguf_file import GgufError, GgufFile, GgufIndex, part_names
from moe_plugin.checkpoint.gguf_header import Header, HeaderError, read_header
from moe_plugin.checkpoint.hub_file import HubError, HubFile, asking_the_hub
from moe_plugin.checkpoint.location import Location
from moe_plugin.util.log import log
from moe_plugin.util.paths import absolute_path

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_ON_HUB = re.compile(rf"({REPOSITORY}):([\w./-]+)")
# Repositories keep these beside the model, often with a quantization in their names.
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")
_QUANTIZATION = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|(?:MX|NV)FP4\w*)(?=[.-])", re.IGNORECASE)


def is_on_hub(text: str) -> bool:
    return bool(_ON_HUB.fullmatch(text)) and not Path(text).exists()


def portable(text: str) -> str:
    """Means the same in any process. Links stay, since in a model cache only they have the parts' names."""
    return text if is_on_hub(text) else str(absolute_path(text))


def read_index(text: str) -> GgufIndex:
    """Downloads nothing but headers."""
    if not is_on_hub(text):
        return GgufFile(Path(text))
    with _naming(text):
        return cached if (cached := _cached(text)) else _remote_index(text, _list_parts(text))


def open_file(text: str, refresh: bool = False) -> GgufFile:
    """Downloads it if need be. With `refresh`, a cached file is used only if it is current or the hub cannot say."""
    if not is_on_hub(text):
        return GgufFile(Path(text))
    if not refresh and (cached := _cached(text)):
        return cached
    with _naming(text):
        try:
            return _download(text)
        except HubError as error:
            if not (cached := _cached(text)):
                raise
            if not hub.is_offline_mode():
                log.warning("using the cached %s, which may be out of date: it %s", text, error)
            return cached


@contextlib.contextmanager
def _naming(text: str) -> Iterator[None]:
    try:
        yield
    except (HubError, HeaderError) as error:
        raise GgufError(text, str(error)) from error


def _choose(names: Iterable[str], tag: str) -> list[str]:
    """As llama.cpp does, takes the first model whose name has the tag, in any case. But F16 is not found in BF16."""
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![^.-])", re.IGNORECASE)
    return next((part_names(name) for name in _models(names) if pattern.search(name)), [])


def _models(names: Iterable[str]) -> list[str]:
    files = (name for name in names if name.endswith(".gguf"))
    return sorted(name for name in files if not any(word in name.rpartition("/")[2] for word in _COMPANIONS))


def _list_parts(text: str) -> list[str]:
    repository, _, tag = text.partition(":")
    with asking_the_hub():
        names = hub.list_repo_files(repository)
    if parts := _choose(names, tag):
        return parts
    offered = sorted({found[-1] for found in map(_QUANTIZATION.findall, _models(names)) if found})
    remedy = f"Choose one of {', '.join(offered)}." if offered else "Name a repository of GGUF files."
    raise GgufError(text, f"matches no file of {repository}. {remedy}")


def _cached(text: str) -> GgufFile | None:
    """Another tool may have moved the cache's branch on, so older snapshots count too."""
    repository, _, tag = text.partition(":")
    location = Location(repository)
    snapshots = sorted(location.cache.glob("snapshots/*"), key=lambda each: each.stat().st_mtime, reverse=True)
    for folder in filter(None, (location.folder(), *snapshots)):
        parts = _choose((str(path.relative_to(folder)) for path in folder.rglob("*.gguf")), tag)
        if parts and all((folder / part).is_file() for part in parts):
            return GgufFile(folder / parts[0])
    return None


def _remote_index(text: str, parts: list[str]) -> GgufIndex:
    def find(part: str, commit: str | None = None) -> HubFile:
        if file := HubFile.find(text.partition(":")[0], part, commit):
            return file
        raise GgufError(text, f"has a missing part: {part}. Choose another quantization.")

    def header(part: str) -> Header:
        file = find(part, first.commit)
        return read_header(partial(file.read, may_skip=True), file.size)

    first = find(parts[0])
    with ThreadPoolExecutor(8) as executor:
        return GgufIndex(text, list(executor.map(header, parts)))


def _download(text: str) -> GgufFile:
    repository, parts = text.partition(":")[0], _list_parts(text)
    if not all(isinstance(hub.try_to_load_from_cache(repository, part), str) for part in parts):
        _remote_index(text, parts)  # which refuses what could not be served
        log.info("downloading %s of %s%s", parts[0], repository, f", in {len(parts)} parts" * (len(parts) > 1))
    with asking_the_hub():
        folder = hub.snapshot_download(repository, allow_patterns=list(map(glob.escape, parts)))
    return GgufFile(Path(folder, parts[0]))
