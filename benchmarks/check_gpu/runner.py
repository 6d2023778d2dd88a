"""Runs each part in a process of its own, so that none can take the others with it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from check_gpu import findings
from check_gpu.findings import Figure, Problem
from check_gpu.report import Outcome, Report, Status
from check_gpu.schedule import Part

_SECONDS_TO_DIE = 5  # a process that is stuck in the driver may never
_LOG_LINES = 12

Command = Callable[[Part, Path, float, bool], Sequence[str]]


def child_command(part: Part, found: Path, seconds: float, is_tiny: bool) -> list[str]:
    return [sys.executable, "-u", "-m", "check_gpu.child", part.module, str(found), str(seconds), str(int(is_tiny))]


def run_all(parts: Sequence[Part], report: Report, seconds: float, command: Command = child_command) -> None:
    deadline = time.monotonic() + seconds
    for index, part in enumerate(parts):
        limit = max(deadline - time.monotonic(), 0) * part.share / sum(later.share for later in parts[index:])
        print(f"==> {part.name}, for {limit:.0f} s at most", end=": ", flush=True)
        report.record(part, Outcome("running"))
        report.record(part, outcome := _run(part, report, limit, command))
        print(f"{outcome.status} in {outcome.seconds:.0f} s", flush=True)
        if outcome.status == "interrupted":
            return


def _run(part: Part, report: Report, limit: float, command: Command) -> Outcome:
    log, start = report.folder / f"{part.name}.log", time.monotonic()
    with tempfile.TemporaryDirectory(prefix="check-gpu-") as folder:
        path = Path(folder) / "findings"
        status, cause = _supervise(command(part, path, limit, report.is_tiny), log, limit)
        found = findings.read(path)
    problems = [finding.text for finding in found if isinstance(finding, Problem)]
    if cause:
        last_lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        problems.insert(0, "\n".join([f"{cause} {log.name} ends with:", *last_lines]))
    elif not found:
        problems.append(f"It found nothing; see {log.name}.")
    figures = [finding for finding in found if isinstance(finding, Figure)]
    return Outcome("failed" if problems and status == "passed" else status, time.monotonic() - start, figures, problems)


def _supervise(command: Sequence[str], log: Path, limit: float) -> tuple[Status, str | None]:
    with log.open("w") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True)
    try:
        code = process.wait(limit)
    except subprocess.TimeoutExpired:
        return "timed out", f"It was ended after {limit:.0f} s. If it was only slow, raise --minutes."
    except KeyboardInterrupt:
        return "interrupted", "The check was told to stop."
    finally:
        with contextlib.suppress(ProcessLookupError):  # with its compilers or shards
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_DIE)
    if code == 0:
        return "passed", None
    return "crashed", f"It died: {signal.strsignal(-code)}." if code < 0 else f"It exited with {code}."
