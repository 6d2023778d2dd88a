"""Starts the command that `moe-plugin plan` prints, and compares the RAM that it takes with the plan.

Run it with scripts/with-vllm or with-sglang. Options that it does not know go to `plan`.
"""

import argparse
import json
import shlex
import subprocess
import tempfile

from local_server import GRANITE, serving
from moe_plugin.util.log import format_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=GRANITE)
    arguments, options = parser.parse_known_args()
    plan = json.loads(subprocess.check_output(["moe-plugin", "plan", arguments.model, "--json", *options]))
    words = shlex.split(plan["command"])
    command, model_and_flags = words[: words.index(plan["model"])], words[words.index(plan["model"]) :]
    with tempfile.NamedTemporaryFile("w", prefix="planned-", suffix=".log", delete=False) as log:
        print(f"{plan['command']}\nthe server logs to {log.name}", flush=True)
        with serving(plan["engine"], *model_and_flags, log=log, command=command) as server:
            prompt = [10 + index % 1000 for index in range(min(plan["prefill_chunk"], plan["context"] - 16))]
            server.post("/v1/completions", prompt=prompt, max_tokens=8)
            planned, taken = plan["ram"]["needed"], server.memory()
    print(f"planned {format_bytes(planned)}, taken {format_bytes(taken)}: {planned / taken - 1:+.1%}")


if __name__ == "__main__":
    main()
