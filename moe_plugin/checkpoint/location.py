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
    """Where a model is, as the engine was told."""

    name: str  # a folder, or a name on Hugging Face
    revision: str | None = None
    download_folder: str | None = None

    @classmethod
    def of(cls, name: str, revision: str | None = None, download_folder: str | None = None) -> Self:
        """Return the location for a name, which may be the path of a snapshot in the hub's cache.

        Offline, vLLM replaces a model's name with that path. It is still the same model.
        """
        match = _SNAPSHOT.fullmatch(name)
        if not match:
            return cls(name, revision, download_folder)
        snapshot = cls(match["name"].replace("--", "/"), match["commit"], match["root"])
        is_in_usual_cache = snapshot.cache == cls(snapshot.name).cache
        return cls(snapshot.name, snapshot.revision, download_folder) if is_in_usual_cache else snapshot

    @property
    def cache(self) -> Path:
        """The model's own folder in the hub's cache."""
        root = absolute_path(self.download_folder or constants.HF_HUB_CACHE).resolve()
        return root / "--".join(["models", *self.name.split("/")])

    def commit(self) -> str | None:
        """Return the commit of the config that the engine has read.

        It is None for a folder, and for a model that was never fetched.
        """
        try:
            validate_repo_id(self.name)
        except ValueError:
            return None
        if Path(self.name).is_dir():
            return None
        # vLLM pins a branch when it starts, in a string that still reads as the branch.
        revision = getattr(self.revision, "resolved", self.revision) or "main"
        if COMMIT.fullmatch(revision):
            return revision
        for cache in (self.cache, Location(self.name).cache):  # a download folder gets only the weights
            with contextlib.suppress(OSError):
                commit = (cache / "refs" / revision).read_text().strip()
                if COMMIT.fullmatch(commit):
                    return commit
        return None

    def folder(self) -> Path | None:
        """Return where the weights are, or would be once they were downloaded."""
        if Path(self.name).is_dir():
            return Path(self.name).resolve()
        commit = self.commit()
        return self.snapshots(commit)[0] if commit else None

    def folders(self) -> list[Path]:
        """Return every folder in which an engine may find the weights, in the order in which it looks."""
        commit = self.commit()
        if commit:
            return self.snapshots(commit)
        folder = self.folder()
        return [folder] if folder else []

    def snapshots(self, commit: str) -> list[Path]:
        """Return a commit's folder in the download folder and in the usual cache, where SGLang looks too."""
        caches = dict.fromkeys((self.cache, Location(self.name).cache))
        return [(cache / "snapshots" / commit).resolve() for cache in caches]
