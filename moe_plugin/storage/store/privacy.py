"""Keeps an entry from whoever may not read the checkpoint that it was packed from."""

import contextlib
import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from moe_plugin.util.log import log

_OWNER = 0o700
_OWNER_AND_GROUP = 0o770
_ANYONE = 0o777


def widest_mode(sources: Iterable[Path], group: int) -> int:
    """Return the widest mode for a folder of that group whose readers can all read these files too.

    A folder on the way to a file counts, since a private one hides a public file.
    """
    resolved = [source.resolve() for source in sources]
    mode = _ANYONE
    for path in {*resolved, *(folder for source in resolved for folder in source.parents)}:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):  # a download may be gone, or still to come
            mode &= _mode_allowed_by(path, group)
    return mode


def _mode_allowed_by(path: Path, group: int) -> int:
    status = path.stat()
    is_folder = stat.S_ISDIR(status.st_mode)
    admits_group = status.st_mode & (stat.S_IXGRP if is_folder else stat.S_IRGRP)
    admits_others = status.st_mode & (stat.S_IXOTH if is_folder else stat.S_IROTH)
    if admits_group and admits_others:
        return _ANYONE
    # Under an access list, the group's bits are only a limit for the users that it names.
    if admits_group and status.st_gid == group and not _has_access_list(path):
        return _OWNER_AND_GROUP
    return _OWNER


def _has_access_list(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def restrict(folder: Path, sources: Iterable[Path]) -> None:
    """Narrow the mode of an entry, and of its files, to what the sources allow. It is never widened."""
    status = folder.stat()
    allowed = widest_mode(sources, status.st_gid)
    forbidden = _ANYONE & ~allowed
    if not status.st_mode & forbidden:
        return
    for path in (folder, *folder.iterdir()):
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                path.chmod(stat.S_IMODE(path.stat().st_mode) & ~forbidden)
    if folder.stat().st_mode & forbidden and widest_mode([folder], status.st_gid) & forbidden:
        _warn_once(folder)


@functools.cache
def _warn_once(folder: Path) -> None:
    log.warning(
        "users who may not read the checkpoint can read its experts in %s, whose mode cannot be changed. "
        "Put --moe-store in a private folder.",
        folder,
    )
