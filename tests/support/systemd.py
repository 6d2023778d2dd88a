"""Stands in for systemd, towards the script that reports a server's health."""

import os
import signal
import socket
import subprocess
import tempfile

from support.tools import ROOT


def first_notification(url, seconds):
    """What the script first sends about the server at that address, or None if it sends nothing for that long."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"{folder}/notify")
        listener.settimeout(seconds)
        command = [ROOT / "examples/deploy/report-health", url, "sleep", "600"]
        variables = os.environ | {"NOTIFY_SOCKET": f"{folder}/notify"}
        with subprocess.Popen(command, env=variables, start_new_session=True) as process:
            try:
                return listener.recv(4096).decode().split()
            except TimeoutError:
                assert process.poll() is None
                return None
            finally:
                os.killpg(process.pid, signal.SIGKILL)
