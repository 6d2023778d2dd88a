"""Finds where the kernel has put some of this process's memory: on which NUMA nodes, and in pages of what size."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moe_plugin.host import system_files

HUGE_PAGE_SETTINGS = "sys/kernel/mm/transparent_hugepage"
_USUAL_HUGE_PAGE_BYTES = 2 << 20
_SMAPS_ENTRY = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) .*?^Rss: +(\d+).*?^AnonHugePages: +(\d+)", re.M | re.S)


class Region(NamedTuple):
    """A range of addresses, with the node that it should be on. That is None on a machine with one node."""

    address: int
    size: int
    node: int | None


@dataclass(frozen=True)
class PagePlacement:
    """Shares of the resident memory, from 0 to 1. None means that there was nothing to measure."""

    on_own_node: float | None = None
    in_huge_pages: float | None = None


class _Mapping(NamedTuple):
    """One of the kernel's mappings. It joins neighbours that are alike, so one may hold several regions."""

    start: int
    end: int
    resident_bytes: int
    huge_bytes: int
    bytes_by_node: Counter[int | None]  # of the regions in it

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def regions_share(self) -> float:
        """The part of it that the regions take."""
        return self.bytes_by_node.total() / self.size


def measure(regions: Sequence[Region], root: Path = Path("/")) -> PagePlacement:
    """Return where the regions' pages are. The kernel walks every page table for this, so call it seldom."""
    mappings = list(_mappings(regions, root))
    has_nodes = any(region.node is not None for region in regions)
    return PagePlacement(_on_own_node(mappings, root) if has_nodes else None, _in_huge_pages(mappings, root))


def _mappings(regions: Sequence[Region], root: Path) -> Iterator[_Mapping]:
    """Yield the mappings that hold some of the regions, and have pages in RAM."""
    for entry in _SMAPS_ENTRY.finditer(system_files.read(root / "proc/self/smaps")):
        start = int(entry[1], 16)
        end = int(entry[2], 16)
        by_node = Counter[int | None]()
        for region in regions:
            if region.address < end and region.address + region.size > start:
                by_node[region.node] += min(end, region.address + region.size) - max(start, region.address)
        if by_node and int(entry[3]):
            yield _Mapping(start, end, int(entry[3]) << 10, int(entry[4]) << 10, by_node)


def _on_own_node(mappings: Iterable[_Mapping], root: Path) -> float | None:
    """Return the share that is on its region's node.

    Where `mbind` is forbidden, regions of several nodes share a mapping. Then only a surplus on one node shows.
    """
    text = system_files.read(root / "proc/self/numa_maps")
    lines = {int(line.split()[0], 16): line for line in text.split("\n") if line}
    local = 0.0
    total = 0.0
    for mapping in mappings:
        pages = {int(node): int(count) for node, count in re.findall(r" N(\d+)=(\d+)", lines.get(mapping.start, ""))}
        if not pages:
            continue
        resident = mapping.resident_bytes * mapping.regions_share
        total += resident
        for node, count in pages.items():
            wanted = mapping.bytes_by_node[node] / mapping.bytes_by_node.total()
            local += resident * min(wanted, count / sum(pages.values()))
    return local / total if total else None


def _in_huge_pages(mappings: Iterable[_Mapping], root: Path) -> float | None:
    """Return the share in huge pages. A mapping's ends, which no huge page fits, do not count."""
    page = int(system_files.read(root / HUGE_PAGE_SETTINGS / "hpage_pmd_size") or _USUAL_HUGE_PAGE_BYTES)
    huge = 0.0
    total = 0.0
    for mapping in mappings:
        ends = min(-mapping.start % page + mapping.end % page, mapping.size)
        huge += mapping.huge_bytes * mapping.regions_share
        total += max(mapping.resident_bytes - ends, mapping.huge_bytes) * mapping.regions_share
    return huge / total if total else None
