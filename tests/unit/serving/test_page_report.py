"""What the log says of the experts' pages, and when."""

import pytest

from moe_plugin.host import page_placement
from moe_plugin.host.page_placement import PagePlacement
from moe_plugin.serving.telemetry.page_report import PageReport, log_placement


@pytest.mark.parametrize(
    ("shares", "enabled", "defrag", "lines"),
    [
        ((None, None), "madvise", "madvise", []),
        ((0.95, 1), "madvise", "madvise", ["95.0% are on their own NUMA node and 100.0% are in huge pages"]),
        ((0.94, 1), "madvise", "madvise", ["94.0%", "warning: some experts are read from another NUMA node"]),
        ((None, 0), "never", "never", ["RAM, 0.0% are in", "madvise > /sys/kernel/mm/transparent_hugepage/enabled`"]),
        ((None, 0.5), "always", "defer", ["50.0%", "madvise > /sys/kernel/mm/transparent_hugepage/defrag`"]),
        ((None, 0.9), "always", "defer+madvise", ["90.0%", "compact_memory"]),
    ],
)
def test_a_small_share_gets_the_remedy_that_fits(shares, enabled, defrag, lines, log, tmp_path):
    folder = tmp_path / page_placement.HUGE_PAGE_SETTINGS
    folder.mkdir(parents=True)
    (folder / "enabled").write_text(f"other [{enabled}] never")
    (folder / "defrag").write_text(f"defer [{defrag}] never")
    log_placement(PagePlacement(*shares), tmp_path)
    messages = [record.message for record in log.records if record.module == "page_report"]
    assert all(part in message for part, message in zip(lines, messages, strict=True))


@pytest.mark.parametrize(
    ("filled", "measured"),
    [([100, 100, 100, 100], [0]), ([0, 0, 50, 100, 100, 105, 105, 200, 200], [3, 7])],
    ids=["in RAM", "from a store"],
)
def test_pages_are_measured_once_experts_have_stopped_arriving(filled, measured, monkeypatch):
    monkeypatch.setattr(page_placement, "measure", lambda _: PagePlacement())
    report = PageReport([], filled[0])
    assert [index for index, size in enumerate(filled[1:]) if report.update(size)] == measured
