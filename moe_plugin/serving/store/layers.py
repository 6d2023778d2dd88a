"""A worker's layers in the store: finds those that are still right, and writes the others."""

import contextlib
import dataclasses
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.backends.cpu.selection import reconfigure
from moe_plugin.backends.packing.experts import records
from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.location import Location
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.serving.layer_stages import DeclaredLayer
from moe_plugin.serving.store.entry import StoredEntry
from moe_plugin.serving.store.loaded_files import LoadedFiles
from moe_plugin.serving.store.misread_layers import READ_RIGHTLY, MisreadLayers
from moe_plugin.serving.store.share import Share
from moe_plugin.storage.store import entry, layer_file, native
from moe_plugin.storage.store.layer_file import LAYOUT_VERSION, Description, LayerFile, StoredProjection, UnusableError
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log


class DoubtfulFetchError(PluginError):
    """A layer that was fetched again differs from the one that it replaces."""


@dataclass(frozen=True)
class _Wanted:
    """A layer that the server needs, and what its file must be."""

    layer: DeclaredLayer
    entry: StoredEntry
    file_name: str
    recipe: str
    declared_format: str
    dialects: Sequence[object]


class StoredLayers:
    """The layers that one worker needs of a store. Call `find` for each, then `prepare`, `write` and `complete`."""

    def __init__(self, store: Path, quantize: str | None, location: Location, gguf_parts: Sequence[Path]) -> None:
        self._store = store
        self._quantize = quantize
        self._location = location
        self._gguf_parts = gguf_parts
        self._loaded: LoadedFiles | None = None
        self._entries: dict[Share, StoredEntry] = {}  # several, if the layers differ in their experts
        self._wanted: dict[int, _Wanted] = {}  # by the layer's number, as are the files
        self._files: dict[int, LayerFile] = {}
        self._written: list[_Wanted] = []  # by this start
        self._names = Counter[str]()
        self._unusable = Counter[str]()  # by reason
        self._misread = MisreadLayers(location)
        native.api()  # which compiles it, before any weight is read

    def find(self, layer: DeclaredLayer, preview: LayerDefinition, dialects: Sequence[object]) -> DeclaredLayer:
        """Take a layer on, and return it. If the store has it, it comes back with the config of that file."""
        # The type of 16-bit weights is the checkpoint's own, whichever the engine declares.
        is_plain = all(weight._format.name in SOURCE_FORMATS for weight in preview.weights)
        shapes = [(weight._shape, weight._encoding.has_bias) for weight in preview.weights]
        recipe = entry.digest((shapes, () if is_plain else tuple(dialects)))
        wanted = _Wanted(
            layer, self._entry_of(layer), self._file_name(layer), recipe, preview.up._format.name, dialects
        )
        wanted.entry.needed.append(wanted.file_name)
        self._wanted[layer.number] = wanted
        try:
            file = self._open(wanted)
        except UnusableError as error:
            self._unusable[str(error)] += 1
            return layer
        if not file:
            return layer
        self._files[layer.number] = file
        config = reconfigure(layer.config, file.description.encodings())
        return dataclasses.replace(layer, config=config, is_in_store=True)

    def _file_name(self, layer: DeclaredLayer) -> str:
        """Return a new file name from the numbers in the layer's name, which are the same in every engine."""
        stem = "-".join(["layer", *re.findall(r"[0-9]+", layer.shard.name)])
        self._names[stem] += 1
        suffix = f"_{self._names[stem]}" if self._names[stem] > 1 else ""
        return stem + suffix + entry.EXPERTS

    def _entry_of(self, layer: DeclaredLayer) -> StoredEntry:
        is_made_up = layer.shard.is_dummy and not self._gguf_parts
        self._loaded = self._loaded or LoadedFiles(self._store, self._location, self._gguf_parts, is_made_up)
        share = Share.of(layer.shard, self._quantize, is_made_up)
        if share not in self._entries:
            self._entries[share] = StoredEntry(self._store, self._loaded, share)
        return self._entries[share]

    def _open(self, wanted: _Wanted) -> LayerFile | None:
        """Return the layer's file if there is one, or raise UnusableError if that is of no use."""
        file = wanted.entry.open(wanted.file_name)
        if not file:
            return None
        is_rounded_otherwise = file.description.rounded_to not in (None, wanted.declared_format)
        if file.description.recipe.removesuffix(READ_RIGHTLY) != wanted.recipe or is_rounded_otherwise:
            raise UnusableError("was packed under another config or type")
        self._misread.check(wanted.layer, file, wanted.dialects)
        return file

    def _missing(self) -> list[_Wanted]:
        return [wanted for number, wanted in self._wanted.items() if number not in self._files]

    def unwritten_bytes(self) -> int:
        """Return the size of the files that are still to be written."""
        return sum(wanted.layer.bytes_in_store for wanted in self._missing())

    def prepare(self) -> None:
        """Say what is to be packed, and find what would stop that, before the checkpoint is read."""
        missing = self._missing()
        for reason, count in self._unusable.items():
            log.warning("packing %d layers again, since what %s has of each %s", count, self._store, reason)
        found = len(self._files)
        if found:
            log.info(
                "%s has %d of %d layers, so their experts are not read or packed", self._store, found, len(self._wanted)
            )
        if not missing:
            return
        for stored in dict.fromkeys(wanted.entry for wanted in missing):
            stored.reserve()
        # A file that is of no use is removed before it is replaced, and another server may have written some by now.
        taken = 0
        for wanted in missing:
            with contextlib.suppress(FileNotFoundError):
                taken += (wanted.entry.folder / wanted.file_name).stat().st_size
        needed = self.unwritten_bytes()
        entry.require_room(self._store, needed - taken)
        log.info("packing %s of experts into %s", format_bytes(needed), self._store)

    def layers_to_fetch(self) -> frozenset[int] | None:
        """Return the numbers of the checkpoint's layers that the store lacks, or None if it has none of them."""
        is_known = all(stored.was_found for stored in self._entries.values())
        if not is_known or (self._wanted and not self._files):
            return None
        numbers = {names.layer(wanted.layer.shard.name) for wanted in self._missing()}
        return None if None in numbers else frozenset(number for number in numbers if number is not None)

    def write(self, layer: DeclaredLayer, definition: LayerDefinition, was_rounded: bool) -> None:
        """Pack a layer into its file."""
        assert self._loaded
        wanted = self._wanted[layer.number]
        stored = wanted.entry
        self._loaded.require_unchanged()
        stored.settle()
        description = Description(
            layout_version=LAYOUT_VERSION,
            model=self._location.name + (" with made-up weights" if stored.share.is_made_up else ""),
            share=stored.share.text,
            origin=self._loaded.origin(),
            recipe=wanted.recipe + READ_RIGHTLY,
            rounded_to=wanted.declared_format if was_rounded else None,
            projections=tuple(
                StoredProjection.of(encoding) if encoding else None for encoding in layer.config.encodings
            ),
            record_bytes=layer.config.layout.record_bytes,
            label=stored.label(wanted.file_name),
        )
        path = stored.folder / wanted.file_name
        with stored.writing() as record:
            file = None
            with contextlib.suppress(UnusableError):  # another server may have written it meanwhile
                file = self._open(wanted)
            if file and file.description.projections == description.projections:
                self._files[layer.number] = file
                return
            path.unlink(missing_ok=True)
            self._written.append(wanted)
            layer_file.write(path, description, records(definition, layer.config))
            file = LayerFile(path)
            self._files[layer.number] = file
            is_doubtful = self._loaded.is_read_by_ranges() and record.contradicts(path.name, file.description)
            record.note(path.name, file.description)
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
            stored.withdraw([wanted.file_name for wanted in self._written if wanted.entry is stored])
        self._written.clear()

    def complete(self) -> dict[int, LayerFile]:
        """Return the layers' files, once each is known to be of the checkpoint that the engine has now read."""
        for stored in self._entries.values():
            stored.confirm()
        files = self._files
        self._files = {}
        self._wanted.clear()
        self._written.clear()
        self._entries.clear()
        for file in files.values():
            with contextlib.suppress(OSError):  # which tells `prune` when the entry was last used
                os.utime(file.descriptor)
        if not all(file.is_direct for file in files.values()):
            log.warning(
                "the file system of %s has no direct I/O, so reading experts is slower and fills the page cache. "
                "Put --moe-store on ext4 or XFS.",
                self._store,
            )
        return files
