"""The checkpoint or GGUF file of this start, and whether it is the one that an entry of the store was packed from."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moe_plugin.checkpoint import weight_files
from moe_plugin.checkpoint.hub import published
from moe_plugin.checkpoint.hub.excerpt import CONNECTIONS
from moe_plugin.checkpoint.hub.file import HubError, HubFile
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.weight_files import STEMS, WeightFiles
from moe_plugin.storage.store.hashes import Hashes
from moe_plugin.storage.store.origin import Contents, FileHash, Origin, stamp_of
from moe_plugin.storage.store.record import Record
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log


class UndecidedError(PluginError):
    """The hub cannot say whether a new commit has the weights of an entry."""


class LoadedFiles:
    """The files that the engine is loading. One on this machine is known by its hash, and any other by the hub's.

    A method that takes `folder` may have to read files for their hashes, and remembers them in that entry.
    """

    def __init__(self, store: Path, location: Location, gguf_parts: Sequence[Path], is_made_up: bool) -> None:
        self.location = location
        self._gguf_parts = [part.parent.resolve() / part.name for part in gguf_parts]
        self._is_made_up = is_made_up
        self._hashes = Hashes(store)
        self._on_hub: dict[tuple[str, str], HubFile | None] = {}  # by commit and name
        self._etags: dict[Path, str | None] = {}
        self._edited: list[Path] = []
        self._seen = Origin.of("", [])
        self.look_again()

    def look_again(self) -> None:
        """List the files again, since an engine downloads a checkpoint after it has declared the model."""
        self.require_unchanged()
        self.commit: str | None = None
        self.path = str(self._gguf_parts[0] if self._gguf_parts else self.location.folder() or self.location.name)
        if self._gguf_parts:  # whose names do not matter
            self.files = WeightFiles({f"part {index}": part for index, part in enumerate(self._gguf_parts)}, {})
        elif self._is_made_up:
            self.files = WeightFiles({}, {})
        else:
            self.commit = self.location.commit()
            self.files = weight_files.find(self.location.folders())
        self._seen = Origin.of(self.path, self.local_paths())

    def local_paths(self) -> list[Path]:
        return [*self.files.paths.values(), *(index.path for index in self.files.indexes.values())]

    def require_unchanged(self) -> None:
        """Raise if a file has been written to since the files were last listed."""
        if not self._seen.is_unchanged():
            raise self.changed()

    def changed(self) -> PluginError:
        """Return the error for a checkpoint that changed while it was loading."""
        name = self.path if self._gguf_parts else self.location.name
        return PluginError(f"moe-plugin: {name} changed while it was loading. Start the server again.")

    def origin(self) -> Origin:
        """Return where the checkpoint is. Of a snapshot in the hub's cache, only edited files are stamped."""
        return Origin.of(self.path, self._edited) if self.commit else self._seen

    def is_read_by_ranges(self) -> bool:
        """Return whether some experts may reach the engine as parts of files, which no hash can check."""
        return bool(self.commit) and not self.files.is_whole

    def local_contents(self, folder: Path) -> Contents:
        """Return the contents of what the engine is reading from this machine."""
        if not (self.files.paths or self._is_made_up):
            raise PluginError(
                f"moe-plugin: --moe-store cannot find the weights of {self.location.name}, so it could not tell when "
                "they change. Serve the model from a folder or by its name on Hugging Face."
            )
        stems = set(map(weight_files.stem_of, self.files.paths))
        indexes = {stem: index.digest for stem, index in self.files.indexes.items() if stem in stems}
        return Contents(files=self._local_hashes(folder), indexes=indexes)

    def whole_contents(self, folder: Path) -> Contents:
        """Return the contents, with the hub's hashes for the files that are not here. It raises HubError."""
        if not (self.commit and self.is_read_by_ranges()):
            return self.local_contents(folder)
        on_hub = self.published_contents(self.commit)
        return Contents(files=on_hub.files | self._local_hashes(folder), indexes=on_hub.indexes)

    def published_contents(self, commit: str) -> Contents:
        """Return the contents of one of the repository's commits. It raises HubError."""
        for stem in STEMS:
            path = published.fetch_into_cache(self.location, commit, weight_files.index_name(stem))
            index = weight_files.read_index(path) if path else None
            hashes = self._published_hashes(commit, sorted(index.files) if index else [f"{stem}.safetensors"])
            files = {name: found for name, found in hashes.items() if found}
            if len(files) == len(hashes):
                return Contents(files=files, indexes={stem: index.digest} if index else {})
        raise HubError(f"has no whole checkpoint in safetensors at commit {commit}.")

    def matches(self, record: Record, folder: Path) -> bool:
        """Return whether an entry was packed from these very weights. It raises UndecidedError."""
        if record.contents is None or self._has_other_sizes(record.contents):
            return False
        is_known_commit = self._name_of_commit() in record.commits
        if not (is_known_commit or self._are_absent_files_published(record, record.contents)):
            return False
        if not self._has_same_names(record.contents):
            return False
        for name, found in self._local_hashes(folder).items():
            if name in record.contents.files:
                is_same = found.is_same_file(record.contents.files[name])
            else:  # a repository may hold its weights in two formats
                is_same = bool(self.commit) and self._is_as_published(self.files.paths[name], found)
            if not is_same:
                return False
        return True

    def note_in(self, record: Record, folder: Path) -> None:
        """Add where the contents have now been seen to the record of an entry that matches."""
        name_of_commit = self._name_of_commit()
        self._edited = []
        if name_of_commit and name_of_commit not in record.commits:
            self._edited = self.edited_files(folder)
            if not self._edited:
                record.commits.append(name_of_commit)
        record.add_origin(self.origin())

    def edited_files(self, folder: Path) -> list[Path]:
        """Return the files in the hub's cache that are not known to be as they were published."""
        hashes = self._local_hashes(folder)
        return [path for name, path in self.files.paths.items() if not self._is_as_published(path, hashes[name])]

    def check_download(self, folder: Path) -> None:
        """Raise if a download is shown to be damaged. Warn of one that differs from the hub's, but may be an edit."""
        for name, found in self._local_hashes(folder).items():
            path = self.files.paths[name]
            etag = self._etag(path)
            if not etag or not published.is_sha256(etag) or etag == found.sha256:
                continue
            problem = f"{path} does not have the hash that Hugging Face gives"
            if published.is_untouched(path):
                raise PluginError(f"moe-plugin: {problem}, so it is damaged. {published.download_again(path)}")
            log.warning("%s. Unless you have edited it, it is damaged. %s", problem, published.download_again(path))

    def _name_of_commit(self) -> str | None:
        return f"{self.location.name}@{self.commit}" if self.commit else None

    def _has_other_sizes(self, contents: Contents) -> bool:
        """Return whether a file on this machine differs in size from the contents, which needs no hash."""
        here = contents.files.keys() & self.files.paths.keys()
        stamps = {name: stamp_of(self.files.paths[name]) for name in here}
        return any(not stamp or stamp[0] != contents.files[name].size for name, stamp in stamps.items())

    def _has_same_names(self, contents: Contents) -> bool:
        """Return whether the indexes that are here assign the experts as they did, and a folder has no further file."""
        stems = set(map(weight_files.stem_of, contents.files))
        for stem, index in self.files.indexes.items():
            is_same = contents.indexes.get(stem, index.digest) == index.digest and index.files <= contents.files.keys()
            if stem in stems and not is_same:
                return False
        return bool(self.commit) or self.files.paths.keys() == contents.files.keys()

    def _are_absent_files_published(self, record: Record, contents: Contents) -> bool:
        """Return whether the commit has these contents in each of the files that are not on this machine."""
        absent = sorted(contents.files.keys() - self.files.paths.keys())
        if not (absent and self.commit):
            return not absent
        try:
            for names in (absent[:1], absent):  # the first tells most other models apart
                for name, found in self._published_hashes(self.commit, names).items():
                    if not (found and found.is_same_file(contents.files[name])):
                        return False
            self._complete_snapshot(self.commit, absent)
        except HubError as error:
            earlier = [name.partition("@")[2] for name in record.commits if name.startswith(f"{self.location.name}@")]
            if self.files.is_whole or not earlier:  # then no download is to be saved, or none is likely to be
                return False
            raise UndecidedError(
                f"moe-plugin: {self.location.name} {error} Without the hub, the store cannot tell whether commit "
                f"{self.commit} has the weights that it holds. It does hold those of --revision {earlier[0]}."
            ) from error
        self.look_again()
        return True

    def _complete_snapshot(self, commit: str, names: list[str]) -> None:
        """Give a new commit's snapshot its indexes, and those of these files that the cache has for another."""
        for stem in set(filter(None, map(weight_files.stem_of, names))):
            published.fetch_into_cache(self.location, commit, weight_files.index_name(stem))
        for name in names:
            file = self._on_hub[commit, name]
            if file:
                published.link_if_cached(self.location, name, file)

    def _published_hashes(self, commit: str, names: list[str]) -> dict[str, FileHash | None]:
        """Return the hub's hash of each of these files, or None for one that the commit lacks."""

        def published_hash(name: str) -> FileHash | None:
            if (commit, name) not in self._on_hub:
                self._on_hub[commit, name] = HubFile.find(self.location.name, name, commit)
            file = self._on_hub[commit, name]
            if not file:
                return None
            if file.commit != commit:
                raise HubError(f"is served at commit {file.commit} in place of {commit}. Check HF_ENDPOINT.")
            if published.is_sha256(file.etag):
                return FileHash(size=file.size, sha256=file.etag)
            return FileHash(size=file.size, sha256=None, etag=file.etag)

        with ThreadPoolExecutor(CONNECTIONS) as executor:
            return dict(zip(names, executor.map(published_hash, names), strict=True))

    def _local_hashes(self, folder: Path) -> dict[str, FileHash]:
        with _explaining_reads():
            sha256 = self._hashes.of(self.files.paths.values(), folder)
            hashes = {
                name: FileHash(size=path.stat().st_size, sha256=sha256[path], etag=_made_up_etag(path))
                for name, path in self.files.paths.items()
            }
        self.require_unchanged()
        return hashes

    def _is_as_published(self, path: Path, found: FileHash) -> bool:
        return found.etag is not None or self._etag(path) == found.sha256

    def _etag(self, path: Path) -> str | None:
        """Return the hub's ETag for a file. A hub that fails to give one is not asked for the next."""
        etag = published.linked_etag(path)
        if etag:
            return etag
        if path not in self._etags and all(self._etags.values()):
            self._etags[path] = published.etag_of(path)
        return self._etags.get(path)


def _made_up_etag(path: Path) -> str | None:
    """Return a mirror's own name for a file that is still as it was downloaded."""
    etag = published.linked_etag(path)
    return etag if etag and not published.is_sha256(etag) and published.is_untouched(path) else None


@contextlib.contextmanager
def _explaining_reads() -> Iterator[None]:
    """Turn an OSError into a PluginError that names the file and the remedy."""
    try:
        yield
    except OSError as error:
        raise PluginError(
            f"moe-plugin: cannot read {error.filename or 'the checkpoint'} ({error.strerror}). "
            "Check its permissions and its drive."
        ) from error
