"""Compares files on this machine with what Hugging Face has published, which names each large file by its SHA-256."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub as hub

from moe_plugin.checkpoint.hub.file import HubError, HubFile, if_there
from moe_plugin.checkpoint.location import Location
from moe_plugin.storage.store.hashes import sha256_of
from moe_plugin.util.log import format_bytes, log

_SHA256 = re.compile(r"[0-9a-f]{64}")


def is_sha256(etag: str) -> bool:
    """Return whether a file can be checked against its ETag. Some mirrors make up their own."""
    return bool(_SHA256.fullmatch(etag))


def linked_etag(path: Path) -> str | None:
    """Return the ETag under which a file was downloaded, if it is a link of the hub's cache."""
    if path.is_symlink() and path.readlink().parent.name == "blobs":
        return path.readlink().name
    return None


def etag_of(path: Path) -> str | None:
    """Return the hub's ETag for a file in a snapshot of its cache, or None if it has none or cannot say.

    A cache on a drive with no links keeps no ETag, so then the hub is asked.
    """
    etag = linked_etag(path)
    if etag:
        return etag
    place = _place_on_the_hub(path)
    if place:
        location, name = place
        with contextlib.suppress(HubError):
            file = HubFile.find(location.name, name, location.revision)
            return file.etag if file else None
    return None


def is_untouched(path: Path) -> bool:
    """Return whether nothing has written to a file since the hub's client first linked it into a snapshot.

    Copying can keep a file's time of modification, but not its time of change.
    """
    etag = linked_etag(path)
    if not etag:
        return False
    links = [path]
    place = _place_on_the_hub(path)
    if place:
        location, name = place
        links += [snapshot / name for snapshot in location.cache.glob("snapshots/*")]
    return all(path.stat().st_ctime_ns <= link.lstat().st_mtime_ns for link in links if linked_etag(link) == etag)


def fetch_into_cache(location: Location, commit: str, name: str) -> Path | None:
    """Return a file of a repository through the hub's own cache, or None if there is no such file."""
    folder = location.download_folder
    path = if_there(lambda: hub.hf_hub_download(location.name, name, revision=commit, cache_dir=folder))
    return Path(path) if path else None


def link_if_cached(location: Location, name: str, file: HubFile) -> Path | None:
    """Return a file that the cache already has for another commit, once it is in this one's snapshot too."""
    is_cached = (location.cache / "blobs" / file.etag).is_file()
    return fetch_into_cache(location, file.commit, name) if is_cached else None


def download_again(path: Path) -> str:
    """Return the remedy for a file in the hub's cache that has been shown to be damaged."""
    place = _place_on_the_hub(path)
    if not place:
        return "Download it again."
    location, name = place
    command = ["hf", "download", location.name, name, "--revision", str(location.revision), "--force-download"]
    if location.download_folder:
        command += ["--cache-dir", location.download_folder]
    return f"Download it again, with `{shlex.join(command)}`."


def explain_bad_weights(files: Sequence[Path]) -> str:
    """Return whose fault it is that these files hold a weight that cannot be right, and the remedy."""
    etags = {path: etag_of(path) for path in files}
    comparable = {path: etag for path, etag in etags.items() if etag and is_sha256(etag)}
    if comparable:
        size = sum(path.stat().st_size for path in comparable)
        log.info("reading %s of the download, to tell by the hub's hashes whether it is damaged", format_bytes(size))
    for path, etag in comparable.items():
        if sha256_of(path) != etag:
            return f"{path} is damaged: it does not have the hash that Hugging Face gives. {download_again(path)}"
    if files and len(comparable) == len(files):
        return "The download is sound, so the weights were published that way. Use another checkpoint or quantization."
    return (
        "The checkpoint is badly quantized or damaged. Compare its files with the publisher's checksums, "
        "and if they agree, use another."
    )


def _place_on_the_hub(path: Path) -> tuple[Location, str] | None:
    """Return the repository and commit of a file in a snapshot, and its name there."""
    for folder in path.parents:
        location = Location.of(str(folder))
        if location.revision:
            return location, str(path.relative_to(folder))
    return None
