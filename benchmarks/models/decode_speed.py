"""Granite's speed through a real server: with int4 experts against stock, or with --dense against its absence.

Run it with scripts/with-vllm or scripts/with-sglang. Both servers are up at once and answer in turn, so that they see
the same machine. Flags that it does not know go to the engine, whose own threads OMP_NUM_THREADS sets.
"""

import argparse
import contextlib
import tempfile
from functools import partial

from local_server import COMMANDS, GRANITE, serving
from server_rates import compare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("--dense", choices=("int8", "int6", "int4"), help="the plugin's --moe-dense")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, flags = parser.parse_known_args()
    stock = partial(serving, arguments.engine, GRANITE, *flags)
    in_int4 = partial(stock, "--moe-placement", "cpu", "--moe-quantize", "int4")
    if arguments.dense:
        starts = {"16 bits": in_int4, arguments.dense: partial(in_int4, "--moe-dense", arguments.dense)}
    else:
        starts = {"stock": stock, "moe-plugin": in_int4}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="decode-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        servers = {name: stack.enter_context(start(log=log)) for name, start in starts.items()}
        for title in ("decode", "prompt"):
            compare(title, servers, arguments.rounds)


if __name__ == "__main__":
    main()
