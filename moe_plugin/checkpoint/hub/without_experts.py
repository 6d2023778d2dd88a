"""A checkpoint from Hugging Face less its routed experts, for a server that has those from elsewhere."""

import hashlib
import shutil
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock

from moe_plugin.checkpoint import safetensors_header, weight_files
from moe_plugin.checkpoint.hub import published, views
from moe_plugin.checkpoint.hub.excerpt import CONNECTIONS, Excerpt, Transfer
from moe_plugin.checkpoint.hub.file import HubError, HubFile, NoRangesError
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.names import draft_layer, is_encoder, is_surely_routed, surely_routed_layer
from moe_plugin.checkpoint.safetensors_header import DamagedHeaderError, SafetensorsHeader
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log

_SECONDS_BETWEEN_LINES = 10


class _WholeIsNeeded(Exception):
    """The engine must download the whole checkpoint. The text says why."""


@dataclass(frozen=True)
class _CheckpointFile:
    """One of the checkpoint's safetensors files."""

    name: str
    header: SafetensorsHeader
    source: HubFile | Path  # which is a path if the cache has the whole file


class WithoutExperts:
    """One commit's dense tensors, and the few experts that are needed all the same.

    `stem` is that of the weights' files. `draft_layers` counts the MoE layers of a draft that reads this checkpoint.
    `lacking_layers` numbers the layers that a store is to pack again. Their experts are kept only until `release`.
    With `is_encoder_only`, a GGUF file has the rest of the model, and only a vision or audio encoder is fetched.
    """

    def __init__(
        self,
        location: Location,
        commit: str,
        stem: str = "model",
        draft_layers: int = 0,
        lacking_layers: frozenset[int] = frozenset(),
        is_encoder_only: bool = False,
    ) -> None:
        self._location = location
        self._commit = commit
        self._stem = stem
        self._draft_layers = draft_layers
        self._lacking_layers = lacking_layers
        self._root = location.cache / views.FOLDER
        name = f"{stem}-with-{draft_layers}-draft-layers" if draft_layers else stem
        self._is_encoder_only = is_encoder_only
        if is_encoder_only:
            name = f"{stem}-encoder"
        self._index_name = weight_files.index_name(stem)
        self._lasting_view = self._root / commit / name
        # Each rank may lack other layers, and ends its loading in its own time.
        self._repacking_view = self._root / commit / f"{name}-mending-{uuid.uuid4().hex}"
        self._lease: FileLock | None = None

    def provide(self) -> Path | None:
        """Return a folder for the engine to read, or None if the engine is to get the checkpoint as it always does."""
        if self._is_whole_in_cache():
            self._tidy()
            return None
        view = self._lasting_view
        try:
            if not views.is_sound(view / self._index_name):
                with views.locked(self._root, self._location.name):
                    if not views.is_sound(view / self._index_name):  # another rank or server may have made it
                        views.assemble(view / self._index_name, self._gather(frozenset()))
            if self._lacking_layers:
                view = self._repacking_view
                with views.locked(self._root, self._location.name):
                    members = self._gather(self._lacking_layers)
                    self._lease = FileLock(view.with_suffix(views.LEASE), thread_local=False)
                    self._lease.acquire()
                    views.assemble(view / self._index_name, members)
        except (_WholeIsNeeded, NoRangesError) as reason:
            log.warning("the engine downloads all of %s, since it %s", self._location.name, reason)
            return None
        except HubError as error:
            if hub.is_offline_mode() and weight_files.find(self._location.snapshots(self._commit)).paths:
                return None  # the engine may know what to make of them
            raise PluginError(f"moe-plugin: {self._location.name} {error}") from error
        except OSError as error:
            raise PluginError(
                f"moe-plugin: cannot write to {self._root} ({error.strerror}). Free some space there, or give the "
                "engine another --download-dir."
            ) from error
        self._tidy()
        but = ", but for those that the store lacks" if self._lacking_layers else ""
        part = "for its encoder alone" if self._is_encoder_only else f"without its routed experts{but}"
        log.info("%s is read %s, from %s", self._location.name, part, view)
        return view

    def release(self) -> None:
        """Free the experts of the lacking layers, once the engine has read them."""
        if self._lease:
            self._lease.release()
            self._tidy()

    def has_begun(self) -> bool:
        """Return whether the cache has any weights of this stem, in a view or in a snapshot."""
        folders = (self._root / self._commit, *self._location.snapshots(self._commit))
        return any(any(folder.glob(f"{self._stem}*")) for folder in folders)

    def _tidy(self) -> None:
        def is_wanted(commit: str) -> bool:
            return commit == self._commit or any(map(Path.is_dir, self._location.snapshots(commit)))

        views.tidy(self._root, is_wanted)

    def _is_whole_in_cache(self) -> bool:
        snapshot = self._location.snapshots(self._commit)[0]
        for name in (f"{self._stem}.safetensors", "pytorch_model.bin"):
            index = snapshot / f"{name}.index.json"
            if index.is_file():
                files = set(weight_files.weight_map(index).values())
                return bool(files) and all((snapshot / file).is_file() for file in files)
            if (snapshot / name).is_file():
                return True
        return False

    def _gather(self, layers: frozenset[int]) -> dict[str, views.Member]:
        """Fetch the files of a view that has the experts of these layers too, and return them by name."""
        index = published.fetch_into_cache(self._location, self._commit, self._index_name)
        weight_map = weight_files.weight_map(index) if index else {}
        model_layers = self._model_layers() if self._draft_layers else 0
        kinds = self._kinds_of_part(model_layers, layers)

        wanted = {file for name, file in weight_map.items() if any(is_wanted(name) for is_wanted in kinds.values())}
        files = self._find_files(wanted or {f"{self._stem}.safetensors"})
        in_headers = [name for file in files for name in file.header.tensors]
        self._require_known_names([*weight_map, *in_headers], model_layers)

        members: dict[str, views.Member] = {}
        excerpts = []
        for file in files:
            stem = file.name.removesuffix(".safetensors").replace("/", "--")
            if isinstance(file.source, Path):
                members[f"{stem}.safetensors"] = views.Member(file.source, list(file.header.tensors))
                continue
            for kind, is_wanted in kinds.items():
                # A file may hold stale copies of tensors that the index assigns to another.
                tensors = {
                    name: entry
                    for name, entry in file.header.tensors.items()
                    if is_wanted(name) and weight_map.get(name, file.name) == file.name
                }
                if not tensors:
                    continue
                member_name = f"{stem}-{kind}.safetensors"
                if layers and (self._lasting_view / member_name).is_file():
                    path = self._lasting_view / member_name
                else:
                    digest = hashlib.sha256(repr((file.source.etag, *tensors)).encode()).hexdigest()
                    path = self._root / views.PARTS / digest
                    excerpts.append(Excerpt(file.source, tensors, file.header.data_start, path))
                members[member_name] = views.Member(path, list(tensors))
        self._fetch(excerpts)
        return members

    def _find_files(self, required: set[str]) -> list[_CheckpointFile]:
        """Return the files of these names, and for a draft any file of MTP layers that the index leaves out."""
        optional = {weight_files.UNINDEXED_MTP} if self._draft_layers else set()
        with ThreadPoolExecutor(CONNECTIONS) as executor:
            files = list(filter(None, executor.map(self._find_file, sorted(required | optional))))
        absent = required - {file.name for file in files}
        if absent:
            raise _WholeIsNeeded(f"has no {min(absent)}")
        return files

    def _kinds_of_part(self, model_layers: int, layers: frozenset[int]) -> dict[str, Callable[[str], bool]]:
        """Return a test of a tensor's name for each kind of part that a file is cut into."""
        if self._is_encoder_only:
            return {"encoder": is_encoder}
        kinds: dict[str, Callable[[str], bool]] = {"dense": lambda name: not is_surely_routed(name)}
        if self._draft_layers:
            kinds["draft"] = lambda name: bool(draft_layer(name, model_layers))
        if layers:
            kinds["experts"] = lambda name: surely_routed_layer(name) in layers
        return kinds

    def _require_known_names(self, tensors: list[str], model_layers: int) -> None:
        """Raise unless the tensors' names tell which experts to leave out and which to fetch."""
        if not any(map(is_surely_routed, tensors)):
            raise _WholeIsNeeded("has no tensor that is named as routed experts are")
        if len({draft_layer(name, model_layers) for name in tensors} - {None}) < self._draft_layers:
            raise _WholeIsNeeded("does not tell the draft's experts from the model's")
        unknown = self._lacking_layers.difference(map(surely_routed_layer, tensors))
        if unknown:
            raise _WholeIsNeeded(f"has no tensor that is named as the experts of layer {min(unknown)} are")

    def _model_layers(self) -> int:
        config = published.fetch_into_cache(self._location, self._commit, "config.json")
        count = weight_files.layer_count(weight_files.read_object(config)) if config else None
        if count is None:
            raise _WholeIsNeeded("does not tell the draft's experts from the model's")
        return count

    def _find_file(self, name: str) -> _CheckpointFile | None:
        """Return a file with its header, from the cache or else from the hub, or None if there is no such file."""
        path = weight_files.first_in(self._location.snapshots(self._commit), name)
        if path:
            return _cached_file(name, path)
        file = HubFile.find(self._location.name, name, self._commit)
        if not file:
            return None
        if file.commit != self._commit:
            raise HubError(f"is served at commit {file.commit}, but its config is of {self._commit}. Start again.")
        path = published.link_if_cached(self._location, name, file)
        if path:
            return _cached_file(name, path)
        try:
            return _CheckpointFile(name, safetensors_header.parse(file.read, file.size), file)
        except DamagedHeaderError as error:
            raise HubError(f"has a damaged safetensors file ({error}). Use another revision or mirror.") from None

    def _fetch(self, excerpts: list[Excerpt]) -> None:
        """Download the excerpts, or raise if the drive has no room for them."""
        (self._root / views.PARTS).mkdir(exist_ok=True)
        transfer = Transfer(excerpts)
        started_at = time.monotonic()
        total = transfer.total_bytes
        name = self._location.name
        free = shutil.disk_usage(self._root).free
        if total > free:
            raise PluginError(
                f"moe-plugin: the tensors to fetch of {name} need {format_bytes(total)} more, but the drive of "
                f"{self._root} has {format_bytes(free)} free. Free some, or give the engine another --download-dir."
            )

        def report(done: int) -> None:
            rate = done / (time.monotonic() - started_at)
            log.info("fetched %s of %s, at %s a second", *map(format_bytes, (done, total, rate)))

        if total:
            kept = sum(excerpt.size for excerpt in excerpts) - total
            resumed = f"; {format_bytes(kept)} more is already here" if kept >= 1 << 20 else ""
            log.info("fetching %s of %s, which leaves out its routed experts%s", format_bytes(total), name, resumed)
        transfer.run(report, _SECONDS_BETWEEN_LINES)


def _cached_file(name: str, path: Path) -> _CheckpointFile:
    try:
        return _CheckpointFile(name, safetensors_header.of_file(path), path)
    except DamagedHeaderError as error:
        remedy = published.explain_bad_weights([path])
        raise PluginError(f"moe-plugin: {path} is no sound safetensors file ({error}). {remedy}") from None
