"""The files in examples/deploy, as far as they can be checked without an engine."""

import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from moe_plugin.core.formats import FORMATS
from support.systemd import first_notification
from support.tools import ROOT, run

FOLDER = ROOT / "examples/deploy"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="this machine has no systemd")


def test_all_compile_the_same_formats_and_pin_the_same_revision():
    texts = [(FOLDER / name).read_text() for name in ("vllm.Dockerfile", "sglang.Dockerfile", "moe-plugin.service")]
    (formats,) = {frozenset(re.findall(r"--format (\w+)", text)) for text in texts}
    assert {"q4_k", "q6_k", "q8_0"} <= formats <= FORMATS.keys()
    assert len({re.search(r"--revision\W+([0-9a-f]{40})\b", text)[1] for text in texts}) == 1


@needs_systemd
def test_systemd_accepts_the_unit():
    assert "moe-plugin.service" not in run("systemd-analyze", "verify", FOLDER / "moe-plugin.service").stderr


@needs_systemd
@pytest.mark.parametrize(("status", "seconds", "sent"), [(200, 60, ["READY=1", "WATCHDOG=1"]), (503, 2, None)])
def test_systemd_hears_only_of_a_healthy_server(status, seconds, sent):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert first_notification(f"http://127.0.0.1:{server.server_port}/health", seconds) == sent
