"""Two hosts on one machine: network namespaces that are joined by a virtual cable, and have no route out."""

import contextlib
import ctypes
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from support.tools import require

CABLE = "cable0"
_CLONE_NEWNET = 0x40000000
# Engines take ranks that see the same shared memory for ranks of one host.
OWN_SHARED_MEMORY = ("unshare", "--mount", "--ipc", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh")


class Host(ThreadPoolExecutor):
    """A thread in a namespace of its own. The sockets and the processes that it makes are in there too."""

    def __init__(self, address):
        super().__init__(1)
        self.address, self.thread = address, self.run(_leave_the_network)

    def run(self, function, *arguments, **options):
        return self.submit(function, *arguments, **options).result()

    def ip(self, command):
        self.run(subprocess.run, ["ip", *command.split()], check=True)


def _leave_the_network():
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return threading.get_native_id()


@contextlib.contextmanager
def two_hosts():
    """Raises PermissionError where this user may make no namespace. They end with their threads."""
    require("ip")
    with Host("10.99.0.1") as first, Host("10.99.0.2") as second:
        first.ip(f"link add {CABLE} type veth peer name {CABLE} netns {second.thread}")
        for host in (first, second):
            for command in ("link set lo up", f"address add {host.address}/24 dev {CABLE}", f"link set {CABLE} up"):
                host.ip(command)
        yield first, second
