"""One server on two hosts, through the engine's own launch. Each host has its own network, cache and store."""

import contextlib
import os
import re
from concurrent import futures

import psutil
import pytest

from local_server import COMMANDS, DidNotStartError, serving
from moe_plugin.host.cores import default_threads
from support.engines.engine import ENGINE
from support.engines.hosts import CABLE, OWN_SHARED_MEMORY, two_hosts
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.serving.scraping import scrape

pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(os.geteuid() != 0, reason="making namespaces takes root")]


def launch_flags(rank, head):
    own = {
        "vllm": f"--master-addr {head} --enforce-eager {'--headless' * rank}",
        "sglang": f"--dist-init-addr {head}:29500 --enable-metrics",
    }
    return f"--nnodes 2 --node-rank {rank} --tensor-parallel-size 2 --skip-tokenizer-init {own[ENGINE]}".split()


def is_server(process):
    return process.status() != psutil.STATUS_ZOMBIE and "--node-rank" in process.cmdline()


@contextlib.contextmanager
def on_two_hosts(model, folder, *flags):
    """Takes each host's own flags. Gives each host, with its server."""

    def start(rank, stack):
        (own := folder / str(rank)).mkdir()
        environment = {
            "GLOO_SOCKET_IFNAME": CABLE,
            f"{ENGINE.upper()}_HOST_IP": hosts[rank].address,
            "MOE_PLUGIN_CACHE_DIR": str(own / "cache"),
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": "",
        }
        words = (*launch_flags(rank, hosts[0].address), *flags[rank].format(own=own).split())
        log, command = stack.enter_context((own / "log").open("w")), (*OWN_SHARED_MEMORY, *COMMANDS[ENGINE])
        return stack.enter_context(serving(ENGINE, model, *words, log=log, environment=environment, command=command))

    try:
        with two_hosts() as hosts, contextlib.ExitStack() as stack:
            starts = [host.submit(start, rank, stack) for rank, host in enumerate(hosts)]
            if futures.wait(starts, return_when=futures.FIRST_EXCEPTION).not_done:  # it would wait for the other
                _, alive = psutil.wait_procs([each for each in psutil.Process().children() if is_server(each)], 30)
                for each in alive:
                    each.kill()
                futures.wait(starts)
            yield [(host, each.result()) for host, each in zip(hosts, starts, strict=True)]
    finally:
        print(*(path.read_text()[-10000:] for path in sorted(folder.glob("*/log"))))


def test_each_host_has_its_settings_its_cores_its_store_and_its_metrics(tiny, tmp_path):
    model, flags = tiny("qwen3"), "--moe-placement cpu --moe-store {own}/store"
    with on_two_hosts(model.folder, tmp_path, flags, f"{flags} --moe-isa portable") as servers:
        head, server = servers[0]
        assert disagreement(head.run(server.prompt_logprobs, PROMPT), model.logprobs) <= AGREEMENT
        for host, server in servers:
            seen = host.run(scrape, server, until=lambda now: now.get("routes_total cpu", 0) >= len(PROMPT))
            assert seen["expert_bytes disk"] and seen["cpu_read_bytes_total"]
    for own in (tmp_path / "0", tmp_path / "1"):
        (line,) = re.findall("moe-plugin: took over .*", (own / "log").read_text())
        assert f" {default_threads()} threads" in line and ("/portable/" in line) == (own.name == "1")
        assert any(own.glob("store/**/*.experts")) and any(own.glob("cache/**/*.so"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-placement cpu --moe-quantize int8", "--moe-quantize is not set on rank 0, but int8 on rank 1"),
        ("", "rank 1 runs without the plugin"),
    ],
)
def test_hosts_that_disagree_do_not_start(flags, message, tiny, tmp_path):
    with pytest.raises(DidNotStartError), on_two_hosts(tiny("qwen3").folder, tmp_path, "--moe-placement cpu", flags):
        pass
    assert message in (tmp_path / "0/log").read_text()
