"""The tests marked `cuda`, divided among processes. One that dies is started again, after the test that it died in."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from check_gpu import packages, shard
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.host.cores import process_cores

_ROOT = Path(__file__).resolve().parents[3]
_MOST_SHARDS, _CORES_A_SHARD, _VRAM_A_SHARD = 8, 2, 2 << 30


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    if problem := packages.problem(packages.FOR_TESTS):
        yield Problem(problem)
        return
    count = min(process_cores().threads // _CORES_A_SHARD, gpu.free_bytes() // _VRAM_A_SHARD, _MOST_SHARDS)
    yield from run_shards(["-m", "cuda", *sizes.tests], max(count, 1), _ROOT)


def run_shards(arguments: Sequence[str], count: int, root: Path) -> Iterator[Finding]:
    """Failures are told at once, in case the time runs out."""
    with tempfile.TemporaryDirectory(prefix="check-gpu-") as folder:
        shards = [_Shard(index, count, Path(folder) / str(index), arguments, root) for index in range(count)]
        while running := [each for each in shards if not each.has_ended]:
            time.sleep(0.1)
            for each in running:
                yield from each.news()
        outcomes = [outcome for each in shards for outcome, _ in shard.read(each.journal).values()]
    for outcome in ("passed", "skipped"):
        yield Figure(outcome, outcomes.count(outcome))
    if "passed" not in outcomes:
        yield Problem("no test passed")


class _Shard:
    def __init__(self, index: int, count: int, journal: Path, arguments: Sequence[str], root: Path) -> None:
        self.journal, self.has_ended, self._root = journal, False, root
        cpus = ",".join(str(cpu) for core in process_cores().share(index, count).cores for cpu in core)
        self._command = [sys.executable, "-u", "-m", shard.__name__, f"{index}/{count}", cpus, str(journal), *arguments]
        self._told: set[str] = set()
        self._start()

    def _start(self) -> None:
        self._tests_before = len(shard.read(self.journal))
        # Whatever else is installed must not change the tests, and idle threads would spin on the shard's few cores.
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(self._command, cwd=self._root, env=environment)

    def news(self) -> Iterator[Problem]:
        code, tests = self._process.poll(), shard.read(self.journal)
        for name, (outcome, reason) in tests.items():
            if name not in self._told and (outcome == "failed" or (outcome == "started" and code is not None)):
                self._told.add(name)
                yield Problem(f"{name}: {reason or 'it crashed or hung, and the log says where'}")
        if code is None:
            return
        if code != shard.FINISHED and len(tests) > self._tests_before:
            return self._start()
        self.has_ended = True
        if code != shard.FINISHED:
            yield Problem(f"pytest ended with {code} before it ran a test, and the log says why")
