"""Finds the files that an engine reads a model's weights from, without the network."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from huggingface_hub import constants
from huggingface_hub.utils import validate_repo_id

from moe_plugin.util.paths import absolute_path

COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(rf"(?P<root>.*)/models--(?P<name>[^/]+)/snapshots/(?P<commit>{COMMIT.pattern})/?")


@dataclass(frozen=True)
class Location:
    """As the engine was told it."""

    name: str  # a folder, or a name on Hugging Face
    revision: str | None = None
    download_folder: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None, download_folder: str | None = None) -> Self:
        """Offline, vLLM replaces a model's name with the path of its snapshot. That is still the same model."""
        if not (found := _SNAPSHOT.fullmatch(name)):
            return cls(name, revision, download_folder)
        own = cls(found["name"].replace("--", "/"), found["commit"], found["root"])
        return cls(own.name, own.revision, download_folder) if own.cache == cls(own.name).cache else own

    @property
    def cache(self) -> Path:
        """The model's own folder in the hub's cache."""
        root = absolute_path(self.download_folder or constants.HF_HUB_CACHE).resolve()
        return root / "--".join(["models", *self.name.split("/")])

    def commit(self) -> str | None:
        """That of the config which the engine has read. None for a folder, and for a model that was never fetched."""
        try:
            validate_repo_id(self.name)
        except ValueError:
            return None
        if Path(self.name).is_dir():
            return None
        # vLLM pins a branch when it starts, in a string that still reads as the branch.
        if COMMIT.fullmatch(revision := getattr(self.revision, "resolved", self.revision) or "main"):
            return revision
        for cache in (self.cache, Location(self.name).cache):  # a download folder gets only the weights
            with contextlib.suppress(OSError):
                if COMMIT.fullmatch(commit := (cache / "refs" / revision).read_text().strip()):
                    return commit
        return None

    def folder(self) -> Path | None:
        """Where the weights are, or would be once they were downloaded."""
        if Path(self.name).is_dir():
            return Path(self.name).resolve()
        return self.snapshots(commit)[0] if (commit := self.commit()) else None

    def folders(self) -> list[Path]:
        """Return every folder in which an engine may find the weights, in the order in which it looks."""
        if commit := self.commit():
            return self.snapshots(commit)
        folder = self.folder()
        return [folder] if folder else []

    def snapshots(self, commit: str) -> list[Path]:
        """SGLang looks in the usual cache too, whatever its download folder."""
        caches = dict.fromkeys((self.cache, Location(self.name).cache))
        return [(cache / "snapshots" / commit).resolve() for cache in caches]
