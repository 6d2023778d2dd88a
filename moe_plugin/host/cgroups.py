"""Finds the control groups that limit this process, in either version of the hierarchy."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from moe_plugin.host import system_files


def folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of all above it, since a limit on any of them applies.

    A container sees its own group at the mount point whatever path it is told, so some of these may not exist.
    """
    for line in system_files.read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = PurePosixPath(path.lstrip("/"))
        mounts = {controllers, controller} if controllers else {""}  # version 2 names no controller
        for mount in mounts:
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / level
