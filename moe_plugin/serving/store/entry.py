"""Chooses the entry for one share of a checkpoint, and keeps its record up to date.

No entry is ever overwritten with other weights. Those get an entry of their own.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from moe_plugin.checkpoint.hub.file import HubError
from moe_plugin.checkpoint.location import Location
from moe_plugin.serving.store import unlabelled_entries
from moe_plugin.serving.store.loaded_files import LoadedFiles, UndecidedError
from moe_plugin.serving.store.share import Share
from moe_plugin.storage.store import entry, privacy, upkeep
from moe_plugin.storage.store.layer_file import Label, LayerFile, UnusableError
from moe_plugin.storage.store.origin import Contents
from moe_plugin.storage.store.record import Record
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log


class StoredEntry:
    """The entry for one share of a checkpoint, which is looked for as soon as this object is made.

    Call `reserve` before a download, `settle` before a write, and `confirm` when loading ends.
    """

    def __init__(self, store: Path, loaded: LoadedFiles, share: Share) -> None:
        self._store = store
        self._loaded = loaded
        self.share = share
        self.needed: list[str] = []  # the names of this worker's files
        self.folder = share.folder(store, loaded.path)
        self._record = Record(share=share.key(loaded.path))
        self._is_settled = False
        self.was_found = self._find()

    def _find(self) -> bool:
        """Take an entry that was packed from the loaded files, and return whether there is one."""
        undecided = None
        for folder in sorted(self._folders(), key=self._search_order):
            try:
                record = self._record_if_matching(folder)
            except UndecidedError as error:
                undecided = error
                continue
            if record:
                self.folder = folder
                self._record = record
                return True
        if undecided:  # a hub that is down for a moment must not cost a whole download
            raise undecided
        return False

    def _search_order(self, folder: Path) -> tuple[bool, int]:
        """Return a sort key: first entries that were used at this path, which need no request, then the fullest."""
        record = Record.read(folder)
        if record:
            is_familiar = any(origin.path == self._loaded.path for origin in record.origins)
        else:
            is_familiar = folder == self.share.folder(self._store, self._loaded.path)
        return not is_familiar, -len(entry.layer_paths(folder))

    def _folders(self) -> list[Path]:
        try:
            return entry.folders(self._store)
        except OSError:  # there is no store yet, or writing to it will fail too
            return []

    def _record_if_matching(self, folder: Path) -> Record | None:
        """Return an entry's record if the entry was packed from the loaded files, for this share."""
        record = Record.read(folder)
        if record is None:
            return unlabelled_entries.adopt(self._store, folder, self._loaded, self.share)
        return record if record.share == self._record.share and self._loaded.matches(record, folder) else None

    def open(self, name: str) -> LayerFile | None:
        """Return a layer's file, or None if there is none. It raises UnusableError."""
        if not (self.was_found or self._is_settled):
            return None
        try:
            file = LayerFile(self.folder / name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UnusableError(f"cannot be read ({error.strerror})") from None
        if not self._record.accepts(name, file.description):
            raise UnusableError("is not known to be the layer that its name says")
        return file

    def label(self, name: str) -> Label:
        """Return the label for a layer's file of that name."""
        assert self._record.contents
        return Label(name=name, share=self._record.share, contents=self._record.contents, layers=tuple(self.needed))

    def reserve(self) -> None:
        """Make sure that the entry can be written, and record which layers it is to have."""
        if self.was_found:
            self._update_record()
            return
        with contextlib.suppress(OSError):
            self._explain_new_entry()
        self._claim(None)

    def _explain_new_entry(self) -> None:
        """Say why nothing is reused, if the store has other weights under the same name."""
        for folder in self._folders():
            listing = upkeep.describe(folder)
            place = Location.of(listing.checkpoint or "")
            if listing.share != self.share.text or self._has_another_share(folder, listing.checkpoint or ""):
                continue
            if listing.checkpoint == self._loaded.path:
                log.warning("%s was packed from a checkpoint that has changed since, and is kept as it is", folder)
            elif self._loaded.commit and place.revision and place.name == self._loaded.location.name:
                log.warning(
                    "%s is now at commit %s, whose weights are not known to be in the store. To serve what it has, "
                    "with no download of experts, add --revision %s",
                    place.name,
                    self._loaded.commit,
                    place.revision,
                )

    def _has_another_share(self, folder: Path, checkpoint: str) -> bool:
        record = Record.read(folder)
        return record.share != self._record.share if record else folder != self.share.folder(self._store, checkpoint)

    def _claim(self, contents: Contents | None) -> None:
        """Take the first folder that is free, or has these contents. Ranks and servers thus agree on one."""
        self._record.contents = contents
        for attempt in itertools.count():
            self.folder = self.share.folder(self._store, self._loaded.path, attempt)
            if not self._is_free():
                continue
            with self._locked():
                if self._is_free():
                    self._save()
                    return

    def _is_free(self) -> bool:
        """Return whether the folder is missing, or can be written and holds no other weights."""
        if not os.path.lexists(self.folder):
            return True
        if self.folder not in self._folders() or not os.access(self.folder, os.W_OK):
            return not os.path.lexists(self.folder)  # unless it has just been removed
        record = Record.read(self.folder)
        if record is None or record.contents is None:
            return not entry.layer_paths(self.folder)
        return (record.share, record.contents) == (self._record.share, self._record.contents)

    def settle(self) -> None:
        """Fix the entry's folder and contents by the files that the engine is reading, now that they are downloaded."""
        if self._is_settled:
            return
        self._loaded.look_again()
        self._loaded.check_download(self.folder)
        if self.was_found:
            self._require_match()
            try:
                self._record.contents = self._record.contents or self._loaded.whole_contents(self.folder)
            except HubError as error:
                raise PluginError(f"moe-plugin: {self._loaded.location.name} {error}") from error
        else:
            reserved = self.folder
            contents = self._loaded.local_contents(reserved)
            if not self._find():  # the download may have shown that the store has these weights after all
                self._claim(contents)
            self._record.contents = self._record.contents or contents
            if self.folder != reserved:
                self._remove_if_empty(reserved)
        self._loaded.note_in(self._record, self.folder)
        self._is_settled = True

    def confirm(self) -> None:
        """Raise unless the entry is of the checkpoint that the engine has read. Then record that, if it can be."""
        self._loaded.look_again()
        self._require_match()
        with contextlib.suppress(OSError):
            privacy.restrict(self.folder, self._private_paths())
        if not os.access(self.folder, os.W_OK):
            return
        with contextlib.suppress(HubError):
            self._record.contents = self._record.contents or self._loaded.whole_contents(self.folder)
        if self._record.contents is None:
            return
        self._loaded.note_in(self._record, self.folder)
        if self._updated_record() != entry.read_note(self.folder / entry.RECORD, Record):
            with contextlib.suppress(PluginError):
                self._update_record()

    def _require_match(self) -> None:
        """Raise unless the loaded files still have the weights that the entry was packed from."""
        if self._record.contents is None:
            is_match = bool(self._record_if_matching(self.folder))
        else:
            is_match = self._loaded.matches(self._record, self.folder)
        if not is_match:
            self._loaded.check_download(self.folder)
            raise self._loaded.changed()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Record]:
        """Hold the lock of the settled entry, and yield its record, which is saved before and afterwards."""
        with self._locked():
            self._save()
            yield self._record
            self._save()

    def _update_record(self) -> None:
        with self._locked():
            if self._record.contents is not None:  # without them, the entry is still known by its layers' stamps
                self._save()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the entry's lock, with its folder made and as private as the checkpoint."""
        with entry.explaining_failures(self._store):
            self._store.mkdir(parents=True, exist_ok=True)
            mode = privacy.widest_mode(self._private_paths(), os.getegid())
        with entry.writing(self.folder, mode):
            privacy.restrict(self.folder, self._private_paths())
            yield

    def _private_paths(self) -> list[Path]:
        """Return the paths whose permissions limit who may read the entry."""
        return [] if self.share.is_made_up else [Path(self._loaded.path), *self._loaded.files.paths.values()]

    def _updated_record(self) -> Record:
        """Return this worker's record, joined with what others have saved meanwhile."""
        record = Record.read(self.folder)
        if record is None or record.contents not in (None, self._record.contents):
            record = Record(share=self._record.share)
        record.add(self._record)
        record.layers |= {name: [] for name in self.needed if name not in record.layers}
        return record

    def _save(self) -> None:
        self._record = self._updated_record()
        if self._record != entry.read_note(self.folder / entry.RECORD, Record):
            self._record.save(self.folder)

    def withdraw(self, names: list[str]) -> None:
        """Remove these layers, and the entry too if it is new and has no other."""
        with contextlib.suppress(OSError):
            for name in names:
                (self.folder / name).unlink(missing_ok=True)
        if not self.was_found:
            self._remove_if_empty(self.folder)

    @staticmethod
    def _remove_if_empty(folder: Path) -> None:
        with contextlib.suppress(OSError):
            if not entry.layer_paths(folder):
                upkeep.prune(folder, whole=False)
