"""Whichever engine this environment holds, run offline."""

import importlib
import os
import re
import sys
import tempfile
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from moe_plugin.engines import ENGINES, releases
from moe_plugin.serving.telemetry.monitor import Monitor
from support.packed import packed_digests
from support.processes import EngineError, in_fresh_process
from support.tools import ENGINE

offline = importlib.import_module(f"support.engines.{ENGINE}_offline")
BLOCK_TOLERANCE = 2e-2  # that of the kernels alone
IS_PREVIOUS = metadata.version(ENGINE) == releases.tested(ENGINES[ENGINE])[0]


def assert_lists(listed, found):
    """What has been read of the engine is all that it has. The previous release may have less."""
    assert set(found) <= set(listed) if IS_PREVIOUS else sorted(found) == sorted(listed)


@dataclass(frozen=True)
class Result:
    logprobs: list
    log: str

    @property
    def reports(self):
        """The line that each rank logged."""
        return re.findall("moe-plugin: (took over .*)", self.log)

    @property
    def packed(self):
        """A digest of each layer's packed experts, on every rank."""
        return re.findall(r"packed: (\w+)", self.log)

    @property
    def kernels(self):
        return {re.search(r"kernel (\S+),", report)[1] for report in self.reports}


def run(folder, tokens, moe=None, **options):
    """`options` are tp, ep and pp, and those that both engines spell alike, such as dtype and load_format.

    `adapters` are LoRA folders, of which the first is loaded at the start. The logprobs then come by folder's name,
    with None for the model alone, and an adapter that was refused has the error instead.
    """
    return Result(*_logged(moe, offline.prompt_logprobs, str(folder), tokens, **options))


def block_error(model, **options):
    """The median over tokens, because bf16 sends the odd one to another expert."""
    x, expected = model.block
    actual = _run_last_block(model.folder, x, **options)
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


def _run_last_block(folder, x, **options):
    """Has the engine build and load the model, then runs only its last MoE block. Ranks' outputs are summed."""
    with tempfile.TemporaryDirectory() as outputs:
        try:
            _logged(None, _start_for_block, str(folder), x.numpy(), outputs, **options)
        except EngineError:
            if not any(Path(outputs).iterdir()):
                raise
        return sum(map(torch.load, Path(outputs).iterdir()))


def _start_for_block(folder, x, outputs, prepare=dict, **options):
    def loaded(model):
        with torch.no_grad():
            output = offline.last_block(model)(torch.from_numpy(x).bfloat16()).float()
        torch.save(output, Path(outputs) / str(os.getpid()))
        torch.distributed.barrier()
        raise RuntimeError("the block has run, and the rest of the model cannot")

    options |= prepare()
    offline.call_after_loading(loaded)
    offline.prompt_logprobs(folder, [], **options)


def _logged(moe, function, *arguments, **options):
    settings = {f"MOE_PLUGIN_{name.upper()}": str(value) for name, value in {"placement": "cpu", **(moe or {})}.items()}
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            return in_fresh_process(_redirected, log, settings, function, *arguments, **options), log.read_text()
        except (EngineError, BrokenProcessPool) as error:  # SGLang kills its own process tree
            raise EngineError("\n".join([str(error), *re.findall(r"\w+Error: .*", log.read_text())])) from None
        finally:
            print(log.read_text()[-20000:])


def _redirected(log, settings, function, *arguments, **options):
    os.environ.update(settings)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    stock_attach = Monitor.attach

    def attach(monitor, layers, *arguments):
        print(*(f"packed: {digest}" for digest in packed_digests(layers)), flush=True)
        stock_attach(monitor, layers, *arguments)

    Monitor.attach = attach
    return function(*arguments, **options)
