"""Says how much of the experts in RAM is on its own NUMA node and in huge pages, and what to do if it is little."""

from collections.abc import Sequence
from pathlib import Path

from moe_plugin.backends.base import Layer
from moe_plugin.host import page_placement, system_files
from moe_plugin.host.page_placement import PagePlacement, Region
from moe_plugin.util.log import log

ENOUGH = 0.95
_GROWTH = 1.1  # by which the experts in RAM must have grown before they are measured again
_DROP_CACHES = "sync; echo 3 > /proc/sys/vm/drop_caches"


class PageReport:
    """Measures the layers' memory after loading, and again when a store has filled more of it."""

    def __init__(self, layers: Sequence[Layer], filled_bytes: int) -> None:
        self._regions = [Region(bank.address, bank.size, bank.node) for layer in layers for bank in layer.on_host.banks]
        self._last_bytes = filled_bytes
        self._measured_bytes = 0

    def update(self, filled_bytes: int) -> PagePlacement | None:
        """Log and return a new measurement, if one is due. None is while experts are still arriving."""
        is_steady = filled_bytes == self._last_bytes
        self._last_bytes = filled_bytes
        if not is_steady or filled_bytes <= _GROWTH * self._measured_bytes:
            return None
        self._measured_bytes = filled_bytes
        placement = page_placement.measure(self._regions)
        log_placement(placement)
        return placement


def log_placement(placement: PagePlacement, root: Path = Path("/")) -> None:
    """Log the shares that are known, and a remedy for each that is too small."""
    shares = {"on their own NUMA node": placement.on_own_node, "in huge pages": placement.in_huge_pages}
    known = [f"{share:.1%} are {place}" for place, share in shares.items() if share is not None]
    if known:
        log.info("of the experts in RAM, %s", " and ".join(known))
    if placement.on_own_node is not None and placement.on_own_node < ENOUGH:
        log.warning(
            "some experts are read from another NUMA node, which slows decoding. Their own had too little free memory. "
            "End other programs that `numastat -m` shows to fill it, run `%s` as root, and restart the server.",
            _DROP_CACHES,
        )
    if placement.in_huge_pages is not None and placement.in_huge_pages < ENOUGH:
        log.info("huge pages may speed up decoding. For more, run `%s` as root, and restart.", _huge_page_remedy(root))


def _huge_page_remedy(root: Path) -> str:
    """Return the command that turns huge pages on, or lets the kernel make room for them, or else makes room."""
    for name, bad_choices in (("enabled", ["[never]"]), ("defrag", ["[never]", "[defer]"])):
        setting = f"{page_placement.HUGE_PAGE_SETTINGS}/{name}"
        if set(system_files.read(root / setting).split()) & set(bad_choices):
            return f"echo madvise > /{setting}"
    return f"{_DROP_CACHES}; echo 1 > /proc/sys/vm/compact_memory"
