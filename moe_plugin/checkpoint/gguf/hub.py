"""GGUF files on Hugging Face, named as OWNER/REPO[@REVISION][:TAG], and their copies in the hub's cache."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub as hub
from huggingface_hub import constants

from moe_plugin.checkpoint.gguf import names as gguf_names
from moe_plugin.checkpoint.gguf.file import GgufError, GgufFile, GgufIndex, LocalPart, NoExpertsError
from moe_plugin.checkpoint.gguf.header import Header, HeaderError, Read, TruncatedError, read_header
from moe_plugin.checkpoint.hub.file import HubError, HubFile, asking_the_hub
from moe_plugin.checkpoint.location import COMMIT, Location
from moe_plugin.util.log import log

REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_NAME = re.compile(rf"(?P<repository>{REPOSITORY})(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?(:(?P<tag>[^:\0]+))?")
_CHOICES = "gguf-tags"  # a folder beside the snapshots, which says what each tag meant when the hub was last asked
_CONNECTIONS = 8


@dataclass(frozen=True)
class Choice:
    """The file that a name means."""

    commit: str
    first_part: str  # its path in the repository

    @property
    def parts(self) -> list[str]:
        return gguf_names.part_names(self.first_part)


@dataclass(frozen=True)
class HubName:
    """A GGUF file's name on Hugging Face, as a user gives it."""

    repository: str
    revision: str  # a branch, a git tag or a commit, or empty for the main branch
    tag: str  # a quantization or a file's name, or empty for the default

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _NAME.fullmatch(text)
        return cls(**match.groupdict(default="")) if match else None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        tag = f":{self.tag}" if self.tag else ""
        return f"{self.repository}{revision}{tag}"

    @property
    def is_pinned(self) -> bool:
        """Whether its revision is a commit, so that it always means the same file."""
        return bool(COMMIT.fullmatch(self.revision))

    def pinned_to(self, choice: Choice) -> "HubName":
        """Return the name that always means this very file."""
        return HubName(self.repository, choice.commit, choice.first_part)

    def ask(self) -> tuple[Choice, GgufIndex]:
        """Ask the hub which file this means, and check its headers. Files with no routed experts are passed over."""
        commit, names = self._listing()
        passed_over = []
        for first_part in gguf_names.candidates(names, self.tag):
            if not first_part.lower().endswith(".gguf") and gguf_names.whole_of_piece(first_part):
                break
            choice = Choice(commit, first_part)
            try:
                return choice, self._index(choice)
            except NoExpertsError as error:
                passed_over.append(error)
        in_pieces = self._in_pieces(names)
        if in_pieces:
            raise in_pieces
        raise passed_over[0] if passed_over else self._no_match(names)

    def download(self, choice: Choice) -> None:
        """Download what the cache lacks of a file, and remember that this name means it."""
        missing = [part for part in choice.parts if not self._path(choice.commit, part).is_file()]
        if missing:
            log.info("fetching %s of %s, unless the cache has its bytes", missing[0], self.repository)
        fetch = functools.partial(hub.hf_hub_download, self.repository, revision=choice.commit)
        with asking_the_hub(), ThreadPoolExecutor(_CONNECTIONS) as executor:
            list(executor.map(fetch, missing))
        with contextlib.suppress(OSError):  # a cache that cannot be written still serves
            _write(self._record, f"{choice.commit} {choice.first_part}")
            if not self.is_pinned:  # as the client does. `hf cache prune` removes a snapshot that no ref names.
                _write(self._ref, choice.commit)

    def open(self, choice: Choice) -> GgufFile:
        return GgufFile(self._path(choice.commit, choice.first_part))

    def remembered(self) -> Choice | None:
        """Return the file that this name meant at its last download, if the cache still has it."""
        exact = Choice(self.revision, self.tag)
        if self.is_pinned and self._is_cached(exact):
            return exact
        with contextlib.suppress(OSError, ValueError):
            commit, first_part = self._record.read_text().split(" ", 1)
            choice = Choice(commit, first_part)
            if self._is_cached(choice):
                return choice
        return None

    def find_in_cache(self) -> Choice | None:
        """Return the cached file that this name means, for when the hub cannot say. Another tool may have fetched it.

        A cache has only some of a repository's files, so one that merely resembles the tag is not taken.
        """
        choice = self.remembered()
        if choice:
            return choice
        tag = self.tag or gguf_names.USUAL_TAG
        for folder in self._snapshots():
            names = [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]
            for first_part in gguf_names.candidates(names, tag):
                choice = Choice(folder.name, first_part)
                if self._is_cached(choice) and not gguf_names.is_variant(first_part, tag):
                    with contextlib.suppress(NoExpertsError):
                        self.open(choice)
                        return choice
        return None

    def _listing(self) -> tuple[str, list[str]]:
        """Return the revision's commit and its files. The client's other ways to list them have no timeout."""
        with asking_the_hub():
            info = hub.model_info(
                self.repository, revision=self.revision or None, timeout=constants.HF_HUB_ETAG_TIMEOUT
            )
        if not COMMIT.fullmatch(info.sha or "") or info.siblings is None:
            raise HubError("is listed without its commit or its files. Check HF_ENDPOINT and any proxy.")
        return str(info.sha), [file.rfilename for file in info.siblings]

    def _in_pieces(self, names: list[str]) -> GgufError | None:
        """Return an error with advice if the tag means a file that is cut into pieces, and otherwise None."""
        wholes = set(filter(None, map(gguf_names.whole_of_piece, names)))
        for whole in gguf_names.candidates(wholes, gguf_names.whole_of_piece(self.tag) or self.tag):
            pieces = gguf_names.pieces_of(whole, names)
            if pieces:
                return GgufError(str(self), gguf_names.advice_on_pieces(whole, pieces))
        return None

    def _no_match(self, names: list[str]) -> GgufError:
        """Return the error for a tag that matches none of these files."""
        tags = gguf_names.tags_in(names)
        if tags:
            remedy = f"Choose one of {', '.join(tags)}, or give a file's whole name as the tag."
        elif any(".gguf" in name for name in names):
            remedy = "Give a file's whole name as the tag."
        else:
            remedy = "Name a repository of GGUF files."
        return GgufError(str(self), f"matches no file of {self.repository}. {remedy}")

    def _index(self, choice: Choice) -> GgufIndex:
        with ThreadPoolExecutor(_CONNECTIONS) as executor:
            parts = list(executor.map(functools.partial(self._part, choice.commit), choice.parts, itertools.count()))
        return GgufIndex(str(self), [header for header, _ in parts], [read for _, read in parts])

    def _part(self, commit: str, name: str, number: int) -> tuple[Header, Read]:
        """Return a part's header and its read function. The cache may have its bytes under another commit."""
        path = self._path(commit, name)
        if not path.is_file():
            file = HubFile.find(self.repository, name, commit)
            if not file:
                raise GgufError(str(self), f"has a missing part: {name}. Choose another quantization.")
            path = self._cache / "blobs" / file.etag
            if not path.is_file():
                return self._remote_header(file, number), file.read
        local = LocalPart(path)
        return local.header(number), local.read

    def _remote_header(self, file: HubFile, number: int) -> Header:
        try:
            return read_header(functools.partial(file.read, may_skip=True), file.size, number)
        except TruncatedError as error:
            problem = f"is truncated on Hugging Face ({error.reason}). Choose another quantization or revision."
            raise GgufError(str(self), problem) from None
        except HeaderError as error:
            raise GgufError(str(self), str(error)) from None

    def _snapshots(self) -> list[Path]:
        """Return the snapshots that may stand for the revision, the likeliest first."""
        commit = Location(self.repository, self.revision or None).commit()
        folders = [self._cache / "snapshots" / commit] if commit else []
        if not self.revision:  # another tool may have moved the cache's branch on, without this file
            folders += sorted(self._cache.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
        return folders

    def _is_cached(self, choice: Choice) -> bool:
        return all(self._path(choice.commit, part).is_file() for part in choice.parts)

    def _path(self, commit: str, name: str) -> Path:
        return self._cache / "snapshots" / commit / name

    @property
    def _cache(self) -> Path:
        return Location(self.repository).cache

    @property
    def _ref(self) -> Path:
        """The file in which the hub's client notes the revision's commit."""
        return self._cache / "refs" / (self.revision or "main")

    @property
    def _record(self) -> Path:
        """The file that says what this name meant at its last download."""
        key = f"{self.revision or 'main'}:{self.tag.upper()}"
        return self._cache / _CHOICES / hashlib.sha256(key.encode()).hexdigest()


def _write(path: Path, text: str) -> None:
    """Replace a small file at once, since other processes may be reading it."""
    if path.is_file() and path.read_text() == text:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text)
    partial.replace(path)
