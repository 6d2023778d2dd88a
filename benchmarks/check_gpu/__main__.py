"""Checks and measures the CUDA back end on this machine's GPU. It installs nothing and needs no network."""

import argparse
import math
import signal
import sys
from pathlib import Path

from check_gpu import packages, runner
from check_gpu.report import Report
from check_gpu.schedule import PARTS


def main() -> int:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the reports' folder (%(default)s)")
    parser.add_argument("--only", action="append", choices=names, help="repeatable; by default, every part")
    parser.add_argument("--minutes", type=float, default=7.75, help="for all parts together (%(default)s)")
    parser.add_argument("--tiny", action="store_true", help="only try each part, at a size whose figures mean nothing")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < math.inf:
        parser.error(f"--minutes: expected a number above 0, got {arguments.minutes:g}")
    chosen = [part for part in PARTS if part.name in (arguments.only or names)]
    try:
        report = Report(arguments.out.absolute(), chosen, arguments.tiny)
    except OSError as error:
        parser.error(f"cannot write to {arguments.out} ({error.strerror}); give --out a writable folder")
    if problem := packages.problem(packages.FOR_EVERY_PART):
        report.stop(problem)
    else:
        for number in (signal.SIGTERM, signal.SIGHUP):  # as for Ctrl-C, so that the running part ends too
            signal.signal(number, signal.default_int_handler)
        runner.run_all(chosen, report, 60 * arguments.minutes)
    print(f"\n{report.text()}\nThis is in {report.folder}, as report.txt and report.json, with each part's log.")
    return 0 if report.is_ok else 1


if __name__ == "__main__":
    sys.exit(main())
