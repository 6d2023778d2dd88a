"""Entries as release 0.1.0 wrote them, with no record and no labels.

Such an entry is named by its checkpoint's path, and each layer has that checkpoint's stamps. It gets a record at the
first start that can write one. Its layers stay as they are.
"""

import contextlib
import re
from pathlib import Path

from moe_plugin.checkpoint.hub import published
from moe_plugin.checkpoint.hub.file import HubError
from moe_plugin.checkpoint.location import Location
from moe_plugin.serving.store.loaded_files import LoadedFiles
from moe_plugin.serving.store.share import Share
from moe_plugin.storage.store import entry
from moe_plugin.storage.store.origin import Origin, stamp_of
from moe_plugin.storage.store.record import Record

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|gguf)")


def adopt(store: Path, folder: Path, loaded: LoadedFiles, share: Share) -> Record | None:
    """Return a record for the entry, if it was packed from the loaded files. Its contents may still be unknown."""
    layers = {
        name: layer
        for name, layer in entry.descriptions(folder).items()
        if layer.share == share.text and folder == share.folder(store, layer.origin.path)
    }
    record = Record(share=share.key(loaded.path))
    sound = {name: layer for name, layer in layers.items() if _matches_by_stamps(layer.origin, loaded)}
    if not sound:
        sound = {name: layer for name, layer in layers.items() if _commit_of(layer.origin, loaded)}
        if not sound or not _matches_by_the_hub(next(iter(sound.values())).origin, record, loaded, folder):
            return None
    for name in sound.keys() - entry.possible_copies(sound):
        record.note(name, sound[name])
    return record


def _matches_by_stamps(origin: Origin, loaded: LoadedFiles) -> bool:
    """Return whether the stamps alone show that the loaded files are those that a layer was packed from."""
    stamps = {(Path(path).name, stamp) for path, stamp in origin.stamps.items()}
    files = list(loaded.files.paths.values())
    index = loaded.files.indexes.get("model")  # the only one that was stamped
    if index and not published.linked_etag(index.path):
        files.append(index.path)
    unstamped = [path for path in files if (path.name, stamp_of(path)) not in stamps]
    if loaded.commit and origin.path == loaded.path:
        is_unchanged = all(stamp_of(path) == origin.stamps[path] for path in _stamped_weights(origin))
        return is_unchanged and all(map(published.is_untouched, unstamped))
    if not loaded.files.paths:
        return origin.path == loaded.path and not origin.stamps  # made-up weights
    return not unstamped and not loaded.is_read_by_ranges()


def _commit_of(origin: Origin, loaded: LoadedFiles) -> str | None:
    """Return the commit of the loaded files' repository that a layer was packed from, unless a file had been edited."""
    place = Location.of(origin.path)
    is_published = loaded.commit and place.name == loaded.location.name and not _stamped_weights(origin)
    return place.revision if is_published else None


def _matches_by_the_hub(origin: Origin, record: Record, loaded: LoadedFiles, folder: Path) -> bool:
    """Give the record the contents of its commit, and return whether the loaded files have them too."""
    commit = _commit_of(origin, loaded)
    assert commit
    with contextlib.suppress(HubError):
        record.contents = loaded.published_contents(commit)
    if record.contents is None:  # the hub cannot be asked, but the links in its cache have its hashes
        return commit == loaded.commit and bool(loaded.files.paths) and not loaded.edited_files(folder)
    record.commits.append(f"{loaded.location.name}@{commit}")
    return loaded.matches(record, folder)


def _stamped_weights(origin: Origin) -> list[str]:
    return list(filter(_WEIGHTS.fullmatch, origin.stamps))
