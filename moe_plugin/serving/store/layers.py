"""A worker's layers in the store: finds those that are still right, and writes the others."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from moe_plugin.backends.cpu.selection import reconfigure
from moe_plugin.backends.packing.experts import records
from moe_plugin.checkpoint.location import Location
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.core.weight import Encoding
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.serving.store.entry import StoredEntry
from moe_plugin.serving.store.misread_layers import READ_RIGHTLY, MisreadLayers
from moe_plugin.serving.store.share import Share
from moe_plugin.serving.store.source import Source
from moe_plugin.storage.store import entry, layer_file, native
from moe_plugin.storage.store.layer_file import LAYOUT_VERSION, Description, LayerFile, StoredProjection, UnusableError
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log


class DoubtfulFetchError(PluginError):
    """A layer that was fetched again differs from the one that it replaces."""


@dataclass(frozen=True)
class _Wanted:
    entry: StoredEntry
    file_name: str
    recipe: str
    declared_format: str
    dialects: Sequence[object]


class StoredLayers:
    def __init__(self, store: Path, quantize: str | None, location: Location, gguf_parts: Sequence[Path]) -> None:
        self._store = store
        self._quantize = quantize
        self._location = location
        self._gguf_parts = gguf_parts
        self._source: Source | None = None
        self._entries: dict[Share, StoredEntry] = {}  # several, if the layers differ in their experts
        self._wanted: dict[ServedLayer, _Wanted] = {}
        self._written: list[ServedLayer] = []  # by this start
        self._names = Counter[str]()
        self._unusable = Counter[str]()  # by reason
        self._misread = MisreadLayers(location)
        native.api()  # which compiles it, before any weight is read

    def find(self, layer: ServedLayer, source: LayerDefinition, dialects: Sequence[object] = ()) -> None:
        """Take the layer on. If the store has it, the layer gets that file, and the config that goes with it."""
        # Engines name a layer differently, but number it alike.
        self._names[number := "-".join(["layer", *re.findall(r"[0-9]+", layer.shard.name)])] += 1
        name = number + (f"_{self._names[number]}" if self._names[number] > 1 else "") + entry.EXPERTS
        # The type of 16-bit weights is the checkpoint's own, whichever the engine declares.
        is_plain = all(weight._format.name in SOURCE_FORMATS for weight in source.weights)
        shapes = [(weight._shape, weight._encoding.has_bias) for weight in source.weights]
        recipe = entry.digest((shapes, () if is_plain else tuple(dialects)))
        self._wanted[layer] = _Wanted(self._entry_of(layer), name, recipe, source.up._format.name, dialects)
        self._wanted[layer].entry.needed.append(name)
        try:
            layer.file = self._open(layer)
        except UnusableError as error:
            self._unusable[str(error)] += 1
        if layer.file:
            layer.config = reconfigure(layer.config, list(map(_encoding, layer.file.description.projections)))

    def _entry_of(self, layer: ServedLayer) -> StoredEntry:
        is_made_up = layer.shard.is_dummy and not self._gguf_parts
        self._source = self._source or Source(self._store, self._location, self._gguf_parts, is_made_up)
        share = Share.of(layer.shard, self._quantize, is_made_up)
        if share not in self._entries:
            self._entries[share] = StoredEntry(self._store, self._source, share)
        return self._entries[share]

    def _open(self, layer: ServedLayer) -> LayerFile | None:
        wanted = self._wanted[layer]
        file = wanted.entry.open(wanted.file_name)
        if not file:
            return None
        is_rounded_otherwise = file.description.rounded_to not in (None, wanted.declared_format)
        if file.description.recipe.removesuffix(READ_RIGHTLY) != wanted.recipe or is_rounded_otherwise:
            raise UnusableError("was packed under another config or type")
        self._misread.check(layer, file, wanted.dialects)
        return file

    def prepare(self) -> None:
        """Say what is to be packed, and find what would stop that, before the checkpoint is read."""
        missing = [layer for layer in self._wanted if not layer.file]
        for reason, count in self._unusable.items():
            log.warning("packing %d layers again, since what %s has of each %s", count, self._store, reason)
        if found := len(self._wanted) - len(missing):
            log.info(
                "%s has %d of %d layers, so their experts are not read or packed", self._store, found, len(self._wanted)
            )
        if not missing:
            return
        for stored in dict.fromkeys(self._wanted[layer].entry for layer in missing):
            stored.reserve()
        # A file that is of no use is removed before it is replaced, and another server may have written some by now.
        paths = [self._wanted[layer].entry.folder / self._wanted[layer].file_name for layer in missing]
        taken = sum(path.stat().st_size for path in paths if path.is_file())
        needed = sum(layer.bytes_in_store for layer in missing)
        entry.require_room(self._store, needed - taken)
        log.info("packing %s of experts into %s", format_bytes(needed), self._store)

    def can_be_mended(self) -> bool:
        """Return whether the store has some of the checkpoint, so that the rest can be fetched layer by layer."""
        is_known = all(stored.was_found for stored in self._entries.values())
        return is_known and (not self._wanted or any(layer.file for layer in self._wanted))

    def write(self, layer: ServedLayer, definition: LayerDefinition, was_rounded: bool) -> None:
        assert self._source
        wanted = self._wanted[layer]
        stored = wanted.entry
        self._source.require_unchanged()
        stored.settle()
        description = Description(
            layout_version=LAYOUT_VERSION,
            model=self._location.name + (" with made-up weights" if stored.share.is_made_up else ""),
            share=stored.share.text,
            origin=self._source.origin(),
            recipe=wanted.recipe + READ_RIGHTLY,
            rounded_to=wanted.declared_format if was_rounded else None,
            projections=tuple(map(_stored_projection, layer.config.encodings)),
            record_bytes=layer.config.layout.record_bytes,
            label=stored.label(wanted.file_name),
        )
        path = stored.folder / wanted.file_name
        with stored.writing() as record:
            with contextlib.suppress(UnusableError):  # another server may have written it meanwhile
                layer.file = self._open(layer)
            if layer.file and layer.file.description.projections == description.projections:
                return
            path.unlink(missing_ok=True)
            self._written.append(layer)
            layer_file.write(path, description, records(definition, layer.config))
            layer.file = LayerFile(path)
            is_doubtful = self._source.is_read_by_ranges() and record.contradicts(path.name, layer.file.description)
            record.note(path.name, layer.file.description)
            if is_doubtful:
                path.unlink()
        if is_doubtful:
            raise DoubtfulFetchError(
                f"moe-plugin: the experts that were fetched for {layer.shard.name} are not those that the store had "
                "before, so they have been dropped. Check HF_ENDPOINT and any proxy, and start again. "
                "Bytes that arrive alike twice are accepted."
            )

    def withdraw(self) -> None:
        """Remove the layers that this start has written, since the checkpoint that it read has proved faulty."""
        for stored in self._entries.values():
            wanted = (self._wanted[layer] for layer in self._written)
            stored.withdraw([layer.file_name for layer in wanted if layer.entry is stored])
        self._written.clear()

    def complete(self) -> list[ServedLayer]:
        """Return the layers, once each is known to be of the checkpoint that the engine has now read."""
        if not self._wanted:
            return []
        for stored in self._entries.values():
            stored.confirm()
        layers = list(self._wanted)
        self._wanted.clear()
        self._written.clear()
        self._entries.clear()
        files = [layer.file for layer in layers if layer.file]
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
