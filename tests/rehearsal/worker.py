"""Rehearses many servers for the price of one set of imports: `python -m rehearsal.worker ENGINE ARCHITECTURE`.

Each line of input is a request in JSON. It runs in a fork, and a line with the fork's exit status answers it.
"""

import dataclasses
import faulthandler
import json
import os
import signal
import sys
import traceback
from pathlib import Path

from rehearsal.card import architecture_of
from rehearsal.report import uses_host_functions
from rehearsal.stage import Stage
from support.packed import packed_digests

_MOST_SECONDS = 800


def _fail_every_check():
    from moe_plugin.backends.checks.tolerance import FailedCheckError
    from moe_plugin.backends.cuda import check

    def fail(*_):
        raise FailedCheckError("this rehearsal fails every check")

    check.check_mode = fail


def _serve(stage, folder, flags, vram, log, result, only_loads, fails_check, variables):
    def finish(value):
        Path(result).write_text(json.dumps(value))
        sys.stdout.flush()
        os._exit(0)

    packed = []

    def after_loading(layers):
        if only_loads:  # that many times, since SGLang loads a draft by itself
            packed.append(packed_digests(layers))
            if len(packed) == only_loads:
                digests = [digest for model in packed for digest in model]
                finish({"packed": digests, "uses_host_functions": uses_host_functions(layers)})

    os.environ.update(variables)
    if fails_check:
        _fail_every_check()
    signal.alarm(_MOST_SECONDS)
    with Path(log).open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    faulthandler.disable()  # to take its signals back from the libraries
    faulthandler.enable()
    try:
        finish(dataclasses.asdict(stage.rehearse(folder, flags, vram, 4 << 40, after_loading)))
    except BaseException as error:
        traceback.print_exc()
        finish({"error": f"{type(error).__name__}: {error}"})


def main():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    stage = Stage(sys.argv[1], architecture_of(sys.argv[2]))
    for line in sys.stdin:
        if not (child := os.fork()):
            _serve(stage, **json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)


main()
os._exit(0)  # the engine's handlers expect a real card
