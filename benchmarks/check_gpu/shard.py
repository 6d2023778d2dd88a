"""A process that runs its part of the tests: shard INDEX/COUNT CPUS JOURNAL PYTEST_ARGUMENT...

The journal has a line for each step of each test, so it tells which one a process died in, and which are left.
"""

import faulthandler
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from check_gpu.findings import whole_lines

if TYPE_CHECKING:
    import pytest

FINISHED = 100  # none of pytest's own codes
_SECONDS_A_TEST = 45


def read(journal: Path) -> dict[str, tuple[str, str]]:
    """The latest outcome of each test, and its reason."""
    return {name: (outcome, reason) for name, outcome, reason in map(json.loads, whole_lines(journal))}


class _Plugin:
    def __init__(self, index: int, count: int, journal: Path) -> None:
        self._index, self._count, self._journal = index, count, journal
        self._log = os.dup(sys.stderr.fileno())  # before pytest captures it
        self._outcome, self._reason = "passed", ""

    def _note(self, name: str, outcome: str, reason: str = "") -> None:
        with self._journal.open("a") as file:
            file.write(json.dumps([name, outcome, reason]) + "\n")

    def pytest_collectreport(self, report: "pytest.CollectReport") -> None:
        if report.failed and self._index == 0:
            self._note(report.nodeid, "failed", report.longreprtext[-500:])

    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        earlier, own = read(self._journal), session.items[self._index :: self._count]
        session.items[:] = [item for item in own if item.nodeid not in earlier]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome, self._reason = "passed", ""
        self._note(nodeid, "started")

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        if report.when == "setup":  # which may have had to compile
            faulthandler.dump_traceback_later(_SECONDS_A_TEST, exit=True, file=self._log)
        if not report.passed and self._outcome != "failed":
            crash = getattr(report.longrepr, "reprcrash", None)
            self._outcome, self._reason = report.outcome, (crash.message if crash else report.longreprtext)[:500]
        if report.failed:  # at once, since this process may not live to its summary
            os.write(self._log, f"\n{report.nodeid}\n{report.longreprtext}\n".encode())

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._note(nodeid, self._outcome, self._reason)
        if self._outcome == "failed" and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:  # a kernel's fault would fail every later test of this process
                os._exit(1)
        faulthandler.cancel_dump_traceback_later()


def main(place: str, cpus: str, journal: str, *arguments: str) -> None:
    import pytest

    os.sched_setaffinity(0, map(int, cpus.split(",")))
    index, count = map(int, place.split("/"))
    options = ["-q", "--tb=short", "--no-summary", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    code = pytest.main([*options, *arguments], [_Plugin(index, count, Path(journal))])
    os._exit(FINISHED if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else code)


if __name__ == "__main__":
    main(*sys.argv[1:])
