"""Parts of a file on Hugging Face. The hub's client makes every request, so its token, mirror and retries apply."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from moe_plugin.util.errors import PluginError

# As in the client's own downloads, a connection is given up once it has been cut so often with no new byte.
_FRUITLESS_RETRIES = 5
_CONTENT_RANGE = re.compile(r"bytes (?P<first>[0-9]{1,20})-[0-9]+/(?P<size>[0-9]+|\*)")

Answer = TypeVar("Answer")


class HubError(PluginError):
    """A failure to get something from the hub. Its text follows the name of what was asked for."""


class NoRangesError(HubError):
    """The server answers a request for a part of a file with the whole of it."""


@contextlib.contextmanager
def asking_the_hub() -> Iterator[None]:
    """Turn whatever the hub's client raises into a HubError."""
    try:
        yield
    except PluginError:
        raise
    except Exception as error:  # of whichever HTTP library this release of the client has
        raise HubError(_explanation(_root_cause(error))) from error


def if_there(ask: Callable[[], Answer]) -> Answer | None:
    """Return the hub's answer, or None if the repository has no such file. Some mirrors say so by status alone."""
    with asking_the_hub():
        try:
            return ask()
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if _status(_root_cause(error)) != 404:
                raise
    return None


def _root_cause(error: BaseException) -> BaseException:
    """Return the error of the request itself. After one, the client looks in its cache, and raises for that."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _explanation(error: BaseException) -> str:
    """Return the cause of a failed request and its remedy. Every message about the hub's errors comes from here."""
    status = _status(error)
    if hub.is_offline_mode():
        return "is not in the cache, and HF_HUB_OFFLINE is set. Unset it for one start."
    if isinstance(error, errors.GatedRepoError):
        return "is gated. Ask for access on its page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision on Hugging Face. Check it, or leave it out."
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
        return (
            f"is not given by Hugging Face (status {status}). Check the name, and if the model is private or gated, "
            "run `hf auth login` or set HF_TOKEN."
        )
    if status == 429:
        return "is held back by Hugging Face's rate limit. Try again later, or run `hf auth login` for a higher one."
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"cannot be had from Hugging Face ({cause}). Check the connection and try again."


@dataclass(frozen=True)
class HubFile:
    """A file of one commit. Every request names the commit, so a branch that moves meanwhile changes nothing."""

    url: str
    commit: str
    size: int
    etag: str  # a hash of its contents

    @classmethod
    def find(cls, repository: str, name: str, revision: str | None = None) -> Self | None:
        """Return a repository's file at the revision's present commit, or None if there is no such file."""
        url = hub.hf_hub_url(repository, name, revision=revision)
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        found = if_there(lambda: hub.get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True))
        if not found:
            return None
        if not (found.commit_hash and found.etag and found.size is not None):
            raise HubError(f"is served without the commit, hash or size of {name}. Check HF_ENDPOINT and any proxy.")
        url = hub.hf_hub_url(repository, name, revision=found.commit_hash)
        return cls(url, found.commit_hash, found.size, found.etag)

    def read(self, start: int, stop: int, may_skip: bool = False) -> bytes:
        return b"".join(self.stream(start, stop, may_skip))

    def stream(self, start: int, stop: int, may_skip: bool = False) -> Iterator[bytes]:
        """Yield a range of the file's bytes, and resume it if the connection is cut.

        With `may_skip`, a server that knows no ranges is read from the file's start.
        """
        retries = _FRUITLESS_RETRIES
        while start < stop:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            with (
                asking_the_hub(),
                http_stream_backoff(
                    "GET", self.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
                ) as reply,
            ):
                position = self._position_of(reply, start, stop, may_skip)
                asked_from = start
                try:
                    for chunk in reply.iter_bytes():
                        wanted = chunk[max(start - position, 0) : max(stop - position, 0)]
                        position += len(chunk)
                        if wanted:
                            yield wanted
                            start += len(wanted)
                            retries = _FRUITLESS_RETRIES
                        if position > stop:  # an exact range is read out instead, to keep the connection
                            return
                    if start == asked_from:  # a reply that is only shorter than was asked for is no fault
                        raise ConnectionError("the reply ends early")
                except Exception:
                    retries -= 1
                    if retries < 0:
                        raise
                    time.sleep(1)

    def _position_of(self, reply: Any, start: int, stop: int, may_skip: bool) -> int:
        """Return where in the file a reply starts, and raise unless it is of this very file."""
        hf_raise_for_status(reply)
        self._require_same_file([hop.headers for hop in (*reply.history, reply)])
        if reply.status_code == 200:
            if not may_skip:
                raise NoRangesError("is on a server that does not serve parts of files")
            length = reply.headers.get("Content-Length", str(self.size))
            if length != str(self.size) and "Content-Encoding" not in reply.headers:
                raise HubError(f"arrived with {length} bytes in place of {self.size}. Check HF_ENDPOINT and any proxy.")
            return 0
        given = reply.headers.get("Content-Range", "")
        found = _CONTENT_RANGE.fullmatch(given)
        if not found or int(found["first"]) > start or found["size"] not in (str(self.size), "*"):
            asked = f"bytes {start}-{stop - 1}/{self.size}"
            raise HubError(f"arrived as {given!r} in place of {asked!r}. Check HF_ENDPOINT and any proxy.")
        return int(found["first"])

    def _require_same_file(self, hops: list[Any]) -> None:
        """Raise unless the headers of a reply, and of the redirects that led to it, name this commit and this hash.

        The hub names a large file by X-Linked-Etag, and its CDN then has an ETag of its own. A mirror has only ETag.
        """

        def values_of(header: str) -> set[str]:
            return {hop[header].removeprefix("W/").strip('"') for hop in hops if header in hop}

        commits = values_of(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        hashes = values_of(constants.HUGGINGFACE_HEADER_X_LINKED_ETAG) or values_of("ETag")
        if commits - {self.commit} or (hashes and self.etag not in hashes):
            raise HubError(
                "changed on the server while it was being read. Try again, and check HF_ENDPOINT and any proxy."
            )
