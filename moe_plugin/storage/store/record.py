"""An entry's record: what it was packed from, and which layers it needs."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from moe_plugin.storage.store import entry
from moe_plugin.storage.store.layer_file import Description
from moe_plugin.storage.store.origin import Contents, Origin

_MOST_ORIGINS = 8


class Record(BaseModel):
    """What is known of an entry beyond its layers' own files."""

    share: str  # a digest of the rank's share and of --moe-quantize
    contents: Contents | None = None  # unknown until the checkpoint has been downloaded
    commits: list[str] = []  # as NAME@COMMIT, those on the hub that are known to have these contents
    origins: list[Origin] = []  # where they were seen, the latest last
    layers: dict[str, list[str]] = {}  # by the name of each file that is needed, the fingerprints that it has had

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return an entry's record. If it is lost, the layers' labels stand in, provided that all of them have one."""
        record = entry.read_note(folder / entry.RECORD, cls)
        if record:
            return record
        labels = [description.label for description in entry.descriptions(folder).values()]
        first = labels[0] if labels and all(labels) else None
        if not first:
            return None
        names = (name for label in labels if label for name in label.layers)
        return cls(share=first.share, contents=first.contents, layers={name: [] for name in names})

    def save(self, folder: Path) -> None:
        """Write the record into an entry, whose lock the caller holds."""
        entry.save_note(folder / entry.RECORD, self)

    def accepts(self, name: str, description: Description) -> bool:
        """Return whether a file is the layer of this entry that its name says."""
        label = description.label
        if label:
            return (label.name, label.share, label.contents) == (name, self.share, self.contents)
        return _fingerprint(description) in self.layers.get(name, ())

    def contradicts(self, name: str, description: Description) -> bool:
        """Return whether the layer has been packed in the same way before, and never to these bytes."""
        alike = [known for known in self.layers.get(name, ()) if known.startswith(_method(description))]
        return bool(alike) and _fingerprint(description) not in alike

    def note(self, name: str, description: Description) -> None:
        """Remember the fingerprint of a layer's file."""
        known = self.layers.setdefault(name, [])
        if _fingerprint(description) not in known:
            known.append(_fingerprint(description))

    def add(self, other: "Record") -> None:
        """Merge in what another process knows of the same entry."""
        self.contents = self.contents or other.contents
        self.commits = sorted({*self.commits, *other.commits})
        for origin in other.origins:
            self.add_origin(origin)
        for name, fingerprints in other.layers.items():
            self.layers[name] = list(dict.fromkeys([*self.layers.get(name, ()), *fingerprints]))

    def add_origin(self, origin: Origin) -> None:
        elsewhere = [known for known in self.origins if known.path != origin.path]
        self.origins = [*elsewhere, origin][-_MOST_ORIGINS:]


def _method(description: Description) -> str:
    """Return a digest of all that decides a layer's bytes, besides its weights."""
    projections = [stored.model_dump_json() if stored else None for stored in description.projections]
    return entry.digest((description.layout_version, description.recipe, description.rounded_to, projections))


def _fingerprint(description: Description) -> str:
    """Return the digest of how a layer was packed, followed by that of its experts' checksums."""
    return _method(description) + entry.digest(description.checksums)
