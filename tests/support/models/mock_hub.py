"""Hugging Face on loopback, with the replies that huggingface_hub's source expects, and faults to order.

Weights are redirected to a second server, as they are to the real hub's CDN.
"""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import pytest
from huggingface_hub import constants

_RESOLVE = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_API = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)(/(?P<what>revision|tree)/(?P<revision>[^/]+))?/?")
_LARGE = (".safetensors", ".gguf", ".bin")


class MockHub:
    """`on_download` is called with each request for a large file's bytes, and may answer it or return "cut"."""

    def __init__(self, cache):
        self.cache, self.commits, self.branches, self._blobs = cache, {}, {}, {}
        self.token, self.has_ranges, self.on_download = None, True, lambda request: None
        self.explains = True  # that a file is missing, which some mirrors do not
        self.redirects = True  # or else it serves large files itself, under a plain ETag, as a mirror does
        self.etag_of = lambda digest: digest  # some mirrors make up their own
        self.requests, self.sent, self.tokens_at_cdn = [], [], []
        hub = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                with contextlib.suppress(ConnectionError):
                    hub._answer(self)

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

            def reply(self, status, body=b"", headers=(), is_cut=False):
                self.send_response(status)
                for key, value in {"Content-Length": len(body), **dict(headers)}.items():
                    self.send_header(key, str(value))
                self.end_headers()
                self.close_connection = is_cut
                if self.command == "GET":
                    self.wfile.write(body[: len(body) // 2] if is_cut else body)
                return True

        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self._cdn = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        for server in self._servers:
            server.handle_error = lambda *_: None  # of clients that hang up
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, repository, files):
        """Moves the main branch to a commit of these files, which are a folder or a mapping of names to bytes."""
        if isinstance(files, Path):
            files = {str(path.relative_to(files)): path.read_bytes() for path in files.rglob("*") if path.is_file()}
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self._blobs |= {hashes[name]: data for name, data in files.items()}
        commit = self.branches[repository] = hashlib.sha1(repr(hashes).encode()).hexdigest()
        self.commits[repository, commit] = hashes
        return commit

    def _answer(self, request):
        path = unquote(urlsplit(request.path).path)
        if path.startswith("/cdn/"):
            self.tokens_at_cdn += request.headers.get_all("Authorization", [])
            return self._send(request, self._blobs[path.removeprefix("/cdn/")], {"ETag": '"the CDN\'s own"'})
        self.requests.append((request.command, path))
        if not (match := _API.fullmatch(path) or _RESOLVE.fullmatch(path)):
            return request.reply(404)
        if (repository := match["repository"]) not in self.branches:
            return request.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = self.branches[repository] if match["revision"] in (None, "main") else match["revision"]
        if (files := self.commits.get((repository, commit))) is None:
            return request.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if match.re is _API:
            return request.reply(200, json.dumps(self._describe(repository, commit, files, match["what"])).encode())
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(401, headers={"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit}
        if not (digest := files.get(match["name"])):
            return request.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"} if self.explains else {})
        if not match["name"].endswith(_LARGE):
            return request.reply(200, self._blobs[digest], headers | {"ETag": f'"{digest}"'})
        if not self.redirects:
            return self._send(request, self._blobs[digest], headers | {"ETag": f'"{self.etag_of(digest)}"'})
        headers |= {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(self._blobs[digest])}
        return request.reply(302, headers=headers | {"Location": f"{self._cdn}/cdn/{digest}"})

    def _describe(self, repository, commit, files, what):
        if what == "tree":
            sizes = {name: len(self._blobs[digest]) for name, digest in files.items()}
            return [{"type": "file", "path": name, "size": sizes[name], "oid": files[name]} for name in files]
        return {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}

    def _send(self, request, data, headers):
        if request.command == "HEAD":
            return request.reply(200, data, headers)
        status, request.start, request.whole = 200, 0, data
        if self.has_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"] or "")):
            request.start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
            status, headers = 206, headers | {"Content-Range": f"bytes {request.start}-{stop - 1}/{len(data)}"}
            data = data[request.start : stop]
        request.size = len(data)
        if (fault := self.on_download(request)) is not True:
            self.sent.append(len(data) // 2 if fault == "cut" else len(data))
            request.reply(status, data, headers, is_cut=fault == "cut")


def point_client_at(url, cache, patch):
    """The client has read its variables by now, but the processes that are still to start have not."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("HF_")]:
        patch.delenv(name)
    home = Path(cache).with_name("home")
    for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HOME": home, "HF_HUB_DISABLE_XET": 1}.items():
        patch.setenv(name, str(value))
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    values = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
    values |= {"HF_TOKEN_PATH": str(home / "token"), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
    for name, value in values.items():
        patch.setattr(constants, name, value)
    patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    huggingface_hub.close_session()


@contextlib.contextmanager
def mock_hub(folder):
    with contextlib.closing(MockHub(folder / "cache")) as hub, pytest.MonkeyPatch.context() as patch:
        point_client_at(hub.url, hub.cache, patch)
        yield hub
    huggingface_hub.close_session()
