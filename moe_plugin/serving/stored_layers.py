"""A worker's layers in the store: finds those that are still right, and writes the others."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from moe_plugin.backends.cpu.packing import records
from moe_plugin.backends.cpu.selection import reconfigure
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.core.weight import Encoding
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.storage import entry, layer_file, native, upkeep
from moe_plugin.storage.layer_file import LAYOUT_VERSION, Description, LayerFile, StoredProjection, UnusableError
from moe_plugin.storage.origin import Origin
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log


@dataclass(frozen=True)
class _Wanted:
    file_name: str
    recipe: str
    declared_format: str


class StoredLayers:
    def __init__(self, store: Path, quantize: str | None, location: Location, gguf_parts: Sequence[Path]) -> None:
        self._store, self._quantize, self._location, self._gguf_parts = store, quantize, location, gguf_parts
        self._wanted: dict[ServedLayer, _Wanted] = {}
        self._names, self._stale = Counter[str](), Counter[str]()
        self._origin: Origin | None = None
        self._is_origin_final = False
        native.api()  # which compiles it, before any weight is read

    def find(self, layer: ServedLayer, source: LayerDefinition, dialects: Sequence[object] = ()) -> None:
        """Takes the layer on. If the store has it, the layer gets that file, and the config that goes with it."""
        # Engines name a layer differently, but number it alike.
        self._names[number := "-".join(["layer", *re.findall(r"[0-9]+", layer.shard.name)])] += 1
        name = number + (f"_{self._names[number]}" if self._names[number] > 1 else "") + entry.EXPERTS
        # The type of 16-bit weights is the checkpoint's own, whichever the engine declares.
        is_plain = all(weight._format.name in SOURCE_FORMATS for weight in source.weights)
        shapes = [(weight._shape, weight._encoding.has_bias) for weight in source.weights]
        recipe = entry.digest((shapes, () if is_plain else tuple(dialects)))
        self._wanted[layer] = _Wanted(name, recipe, source.up._format.name)
        self._origin = self._origin or self._locate(layer.shard)
        try:
            layer.file = self._open(layer)
        except UnusableError as error:
            self._stale[str(error)] += 1
        if layer.file:
            layer.config = reconfigure(layer.config, list(map(_encoding, layer.file.description.projections)))

    def _locate(self, shard: LayerShard) -> Origin:
        if self._gguf_parts:
            parts = [part.parent.resolve() / part.name for part in self._gguf_parts]
            return Origin.of(parts[0], parts)
        location = self._location
        return Origin.of(location.folder() or location.name, () if shard.is_dummy else location.changeable_files())

    def _is_made_up(self, shard: LayerShard) -> bool:
        return shard.is_dummy and not self._gguf_parts

    def _path(self, layer: ServedLayer) -> Path:
        assert self._origin
        shard, is_made_up = layer.shard, self._is_made_up(layer.shard)
        key = (self._origin.path, is_made_up, self._quantize, shard.tp_rank, shard.tp_size, shard.expert_ids)
        # The name must follow from the key, and a hub's snapshot is in a folder that has the model's name.
        title = re.sub(r".*models--(.*)/snapshots/[^/]*", r"\1", self._origin.path).rpartition("/")[2]
        return entry.entry_folder(self._store, title, key) / self._wanted[layer].file_name

    def _open(self, layer: ServedLayer) -> LayerFile | None:
        try:
            file, wanted = LayerFile(self._path(layer)), self._wanted[layer]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UnusableError(f"cannot be read ({error.strerror})") from None
        if not (self._origin and file.description.origin.holds_for(self._origin)):
            raise UnusableError("was packed from a checkpoint that has changed since")
        if file.description.recipe != wanted.recipe or file.description.rounded_to not in (
            None,
            wanted.declared_format,
        ):
            raise UnusableError("was packed under another config or type")
        return file

    def prepare(self) -> None:
        """Says what is to be packed, and finds what would stop that, before the checkpoint is read."""
        missing = [layer for layer in self._wanted if not layer.file]
        for reason, count in self._stale.items():
            log.warning("packing %d layers again, since what %s has of each %s", count, self._store, reason)
        if found := len(self._wanted) - len(missing):
            log.info(
                "%s has %d of %d layers, so their experts are not read or packed", self._store, found, len(self._wanted)
            )
        if not missing:
            return
        self._offer_an_earlier_commit()
        paths = list(map(self._path, missing))
        with entry.writing(paths[0].parent):
            # What is stale is removed before it is replaced, and another server may have written some layers by now.
            taken = sum(path.stat().st_size for path in paths if path.is_file())
            entry.require_room(self._store, (needed := sum(layer.stored_bytes for layer in missing)) - taken)
        log.info("packing %s of experts into %s", format_bytes(needed), self._store)

    def _offer_an_earlier_commit(self) -> None:
        """Even a new model card moves a branch, and the weights may have been deleted since."""
        if self._gguf_parts or not (commit := self._location.commit()):
            return
        with contextlib.suppress(OSError, ValueError):  # there is no store yet, or writing to it will fail too
            stored = (Path(upkeep.describe(folder).checkpoint or "") for folder in upkeep.entries(self._store))
            earlier = {path.name for path in stored if path.parent == self._location.snapshots(commit)[0].parent}
            if earlier and commit not in earlier:
                log.warning(
                    "%s is now at commit %s. To serve what the store has, with no download, add --revision %s",
                    self._location.name,
                    commit,
                    " or ".join(sorted(earlier)),
                )

    def write(self, layer: ServedLayer, definition: LayerDefinition, was_rounded: bool) -> None:
        origin, wanted, shard = self._settled_origin(layer.shard), self._wanted[layer], layer.shard
        description = Description(
            layout_version=LAYOUT_VERSION,
            model=self._location.name + " with made-up weights" * self._is_made_up(shard),
            share=_share(shard),
            origin=origin,
            recipe=wanted.recipe,
            rounded_to=wanted.declared_format if was_rounded else None,
            projections=tuple(map(_stored_projection, layer.config.encodings)),
            record_bytes=layer.config.layout.record_bytes,
        )
        with entry.writing((path := self._path(layer)).parent):
            with contextlib.suppress(UnusableError):  # another server may have written it meanwhile
                layer.file = self._open(layer)
            if not layer.file or layer.file.description.projections != description.projections:
                path.unlink(missing_ok=True)
                layer_file.write(path, description, records(definition, layer.config))
                layer.file = LayerFile(path)

    def _settled_origin(self, shard: LayerShard) -> Origin:
        """The engine downloads a checkpoint after it has declared the model, so the first tensor settles this."""
        assert self._origin
        if not self._origin.is_unchanged():
            raise self._changed()
        if not self._is_origin_final:
            self._origin, self._is_origin_final = self._locate(shard), True
        if not (self._origin.stamps or shard.is_dummy or self._location.commit()):
            raise PluginError(
                f"moe-plugin: --moe-store cannot find the weights of {self._location.name}, so it could not tell when "
                "they change. Serve the model from a folder or by its name on Hugging Face."
            )
        return self._origin

    def complete(self) -> list[ServedLayer]:
        """Returns the layers, once each is known to be of the checkpoint that the engine has now read."""
        layers, self._wanted = list(self._wanted), {}
        files = [layer.file for layer in layers if layer.file]
        now = self._locate(layers[0].shard) if layers else None
        if now and not all(file.description.origin.holds_for(now) for file in files):
            raise self._changed()
        for file in files:
            with contextlib.suppress(OSError):  # which tells `prune` when the entry was last used
                os.utime(file.descriptor)
        if not all(file.is_direct for file in files):
            log.warning(
                "the file system of %s has no direct I/O, so reading experts is slower and fills the page cache. "
                "Put --moe-store on ext4 or XFS.",
                self._store,
            )
        return layers

    def _changed(self) -> PluginError:
        return PluginError(f"moe-plugin: {self._location.name} changed while it was loading. Start the server again.")


def _share(shard: LayerShard) -> str:
    ids = shard.expert_ids
    parts = [f"rank {shard.tp_rank} of {shard.tp_size}"] * (shard.tp_size > 1)
    parts += [f"{len(ids)} of {shard.total_experts} experts, from {ids[0]}"] * (len(ids) < shard.total_experts)
    return ", ".join(parts) or "whole"


def _stored_projection(encoding: Encoding | None) -> StoredProjection | None:
    if encoding is None:
        return None
    scale_dtype = str(encoding.scale_dtype).removeprefix("torch.") if encoding.scale_dtype else None
    return StoredProjection.model_validate(
        vars(encoding) | {"format": encoding.format.name, "scale_dtype": scale_dtype}
    )


def _encoding(stored: StoredProjection | None) -> Encoding | None:
    if stored is None:
        return None
    scale_dtype = getattr(torch, stored.scale_dtype) if stored.scale_dtype else None
    return Encoding(FORMATS[stored.format], stored.block, scale_dtype, stored.has_zero_point, stored.has_bias)
