"""Reads the files under /proc and /sys, in which Linux describes the machine and this process."""

import re
from pathlib import Path


def read(path: Path) -> str:
    """Return a file's text, or an empty string if it is missing or hidden. A path in it may have any bytes."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def numbers(ranges: str) -> list[int]:
    """Return the numbers in a list such as 0-3,8."""
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in pairs for number in range(int(first), int(last or first) + 1)]


def read_numbers(path: Path) -> list[int]:
    """Return the numbers in a file that lists CPUs or nodes."""
    return numbers(read(path))
