"""Paths as people type them, which need not exist yet."""

import os
from pathlib import Path


def absolute_path(typed: str | Path) -> Path:
    """Return the path with `~` expanded, in a form that holds in any process. Raises ValueError for an unknown user."""
    try:
        return Path(typed).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{str(typed)!r} starts with the home folder of no user here. Give the full path.") from None


def nearest_existing(path: Path) -> Path:
    """Return the path if it exists, or else the nearest folder above it that does."""
    return next(candidate for candidate in (path, *path.parents) if os.access(candidate, os.F_OK))
