"""A checkpoint from Hugging Face less its routed experts, for a server that has those from elsewhere.

It is kept in the model's folder of the hub's cache, beside the snapshots and never in one, so no other tool finds it:

    without-experts/parts/HASH       some tensors of one shard, named by that shard's hash and by theirs
    without-experts/COMMIT/VIEW/     links to such parts, and last of all an index; this is what an engine reads

Parts thus outlast a commit that changes no weight, and a draft's view shares the dense ones with the model's.
"""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from filelock import FileLock, Timeout

from moe_plugin.checkpoint.hub_excerpt import CONNECTIONS, Excerpt, Transfer, read_tensors
from moe_plugin.checkpoint.hub_file import HubError, HubFile, NoRangesError, if_there
from moe_plugin.checkpoint.location import Location, weights_in
from moe_plugin.checkpoint.routed_names import draft_layer, is_routed
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log

_FOLDER = "without-experts"
_SECONDS_BETWEEN_LINES = 10
_UNINDEXED_DRAFT = "mtp.safetensors"  # some quantizers leave it out of the index, and SGLang looks for it


class _WholeIsNeeded(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class _Shard:
    name: str
    tensors: dict[str, Any]
    base: int
    source: HubFile | Path  # which is a path if the cache has the whole shard


@dataclass(frozen=True)
class WithoutExperts:
    location: Location
    commit: str
    stem: str = "model"  # of the weights' files; Mistral's own format has "consolidated"
    draft_layers: int = 0  # MoE layers of a draft that reads this checkpoint, and needs its own experts

    def provide(self) -> Path | None:
        """Returns a folder for the engine to read, or None if the engine is to get the checkpoint as it always does."""
        if self._is_whole_in_cache():
            return None
        try:
            if not _is_complete(self._view / self._index_name):
                with self._alone():
                    if not _is_complete(self._view / self._index_name):  # another rank or server may have made it
                        self._make_view()
        except (_WholeIsNeeded, NoRangesError) as reason:
            log.warning("the engine downloads all of %s, since it %s", self.location.name, reason)
            return None
        except HubError as error:
            if hub.is_offline_mode() and any(map(weights_in, self.location.snapshots(self.commit))):
                return None  # the engine may know what to make of them
            raise PluginError(f"moe-plugin: {self.location.name} {error}") from error
        except OSError as error:
            raise PluginError(
                f"moe-plugin: cannot write to {self._root} ({error.strerror}). Free some space there, or give the "
                "engine another --download-dir."
            ) from error
        log.info("%s is read without its routed experts, from %s", self.location.name, self._view)
        return self._view

    def has_begun(self) -> bool:
        """Whether the cache has weights of this stem, of either kind."""
        folders = (self._root / self.commit, *self.location.snapshots(self.commit))
        return any(any(folder.glob(f"{self.stem}*")) for folder in folders)

    @property
    def _root(self) -> Path:
        return self.location.cache / _FOLDER

    @property
    def _view(self) -> Path:
        return (
            self._root / self.commit / (self.stem + f"-with-{self.draft_layers}-draft-layers" * bool(self.draft_layers))
        )

    @property
    def _index_name(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    def _is_whole_in_cache(self) -> bool:
        snapshot = self.location.snapshots(self.commit)[0]
        for name in (f"{self.stem}.safetensors", "pytorch_model.bin"):
            if (index := snapshot / f"{name}.index.json").is_file():
                return _is_complete(index)
            if (snapshot / name).is_file():
                return True
        return False

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The lock ends with its holder, whose every request has a time limit."""
        self._root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._root / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("waiting for another process, which is fetching %s", self.location.name)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _make_view(self) -> None:
        files = self._weight_map()
        model_layers = self._model_layers() if self.draft_layers else 0

        def is_drafts(name: str) -> bool:
            return bool(self.draft_layers and draft_layer(name, model_layers))

        names = {file for name, file in files.items() if not is_routed(name) or is_drafts(name)}
        required = names or {f"{self.stem}.safetensors"}
        with ThreadPoolExecutor(CONNECTIONS) as executor:
            found = executor.map(self._shard, sorted(required | {_UNINDEXED_DRAFT} if self.draft_layers else required))
            shards = list(filter(None, found))
        if absent := required - {shard.name for shard in shards}:
            raise _WholeIsNeeded(f"has no {min(absent)}")
        tensors = [*files, *(name for shard in shards for name in shard.tensors)]
        if not any(map(is_routed, tensors)):
            raise _WholeIsNeeded("has no tensor that is named as routed experts are")
        if len({draft_layer(name, model_layers) for name in filter(is_drafts, tensors)}) < self.draft_layers:
            raise _WholeIsNeeded("does not tell the draft's experts from the model's")

        links: dict[str, tuple[Path, list[str]]] = {}
        excerpts = []
        for shard in shards:
            stem = shard.name.removesuffix(".safetensors").replace("/", "--")
            if isinstance(shard.source, Path):
                links[f"{stem}.safetensors"] = shard.source, list(shard.tensors)
                continue
            for kind, is_wanted in (("dense", lambda name: not is_routed(name)), ("draft", is_drafts)):
                if own := {name: each for name, each in shard.tensors.items() if is_wanted(name)}:
                    part = self._root / "parts" / hashlib.sha256(repr((shard.source.etag, *own)).encode()).hexdigest()
                    excerpts.append(Excerpt(shard.source, own, shard.base, part))
                    links[f"{stem}-{kind}.safetensors"] = part, list(own)
        self._fetch(excerpts)
        self._link(links)

    def _cached(self, name: str) -> dict[str, Any]:
        """A JSON file of the repository, which is empty if there is none. It goes through the hub's own cache."""
        repository, folder = self.location.name, self.location.download_folder
        path = if_there(lambda: hub.hf_hub_download(repository, name, revision=self.commit, cache_dir=folder))
        return _read_object(Path(path)) if path else {}

    def _weight_map(self) -> dict[str, str]:
        return _files_by_tensor(self._cached(self._index_name))

    def _model_layers(self) -> int:
        config = self._cached("config.json")
        if type(count := (config.get("text_config") or config).get("num_hidden_layers")) is not int:
            raise _WholeIsNeeded("does not tell the draft's experts from the model's")
        return count

    def _shard(self, name: str) -> _Shard | None:
        cached = (snapshot / name for snapshot in self.location.snapshots(self.commit))
        if path := next(filter(Path.is_file, cached), None):
            with path.open("rb") as own:
                header = read_tensors(
                    lambda start, stop: os.pread(own.fileno(), stop - start, start), path.stat().st_size
                )
            return _Shard(name, *header, path)
        if not (file := HubFile.find(self.location.name, name, self.commit)):
            return None
        if file.commit != self.commit:
            raise HubError(f"is served at commit {file.commit}, but its config is of {self.commit}. Start again.")
        return _Shard(name, *read_tensors(file.read, file.size), file)

    def _fetch(self, excerpts: list[Excerpt]) -> None:
        (self._root / "parts").mkdir(exist_ok=True)
        transfer, started_at = Transfer(excerpts), time.monotonic()
        total, name = transfer.total_bytes, self.location.name
        if total > (free := shutil.disk_usage(self._root).free):
            raise PluginError(
                f"moe-plugin: the dense weights of {name} need {format_bytes(total)} more, but the drive of "
                f"{self._root} has {format_bytes(free)} free. Free some, or give the engine another --download-dir."
            )

        def report(done: int) -> None:
            rate = done / (time.monotonic() - started_at)
            log.info("fetched %s of %s, at %s a second", *map(format_bytes, (done, total, rate)))

        if total:
            kept = sum(each.size for each in excerpts) - total
            resumed = f"; {format_bytes(kept)} more is already here" * (kept >= 1 << 20)
            log.info("fetching %s of %s, which leaves out its routed experts%s", format_bytes(total), name, resumed)
        transfer.run(report, _SECONDS_BETWEEN_LINES)

    def _link(self, links: dict[str, tuple[Path, list[str]]]) -> None:
        self._view.mkdir(parents=True, exist_ok=True)
        (index := self._view / self._index_name).unlink(missing_ok=True)
        for stale in list(self._view.iterdir()):
            stale.unlink()
        for name, (target, _) in links.items():
            (self._view / name).symlink_to(os.path.relpath(target, self._view))
        weight_map = {tensor: name for name, (_, tensors) in links.items() for tensor in tensors}
        (partial := index.with_suffix(".partial")).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        partial.replace(index)


def _read_object(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return {}


def _files_by_tensor(index: dict[str, Any]) -> dict[str, str]:
    files = index.get("weight_map")
    return {name: str(file) for name, file in files.items()} if isinstance(files, dict) else {}


def _is_complete(index: Path) -> bool:
    names = set(_files_by_tensor(_read_object(index)).values())
    return bool(names) and all((index.parent / name).is_file() for name in names)
