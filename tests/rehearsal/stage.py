"""A process that stands in for a machine with a card."""

import functools
import gc
import importlib
import json
import os
import tempfile
from pathlib import Path

import torch

from rehearsal import gpu_libraries, tensors, torch_cuda
from rehearsal.card import Card
from rehearsal.report import Report
from rehearsal.runtime import Runtime

_OFFLINE = {"DO_NOT_TRACK": "1", "FLASHINFER_NO_DOWNLOAD": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
_LONGEST_PROMPT = 32768
_LEAST_CHUNK = 256  # an engine takes less than its chunk when its cache is short


class Stage:
    """Engines note the architecture as they are imported, so it is fixed here. The process may fork afterwards."""

    def __init__(self, engine, architecture):
        self._engine = importlib.import_module(f"rehearsal.{engine}_engine")
        os.environ.update(_OFFLINE | self._engine.VARIABLES)
        self._card = card = Card(architecture)
        self._runtime = Runtime(card)
        gc.disable()  # imports make much to walk, and little to free
        gpu_libraries.load_driver()
        importlib.import_module("torch._dynamo")  # which must find torch's own functions
        torch_cuda.install(card, self._runtime)
        gpu_libraries.install(card)
        if card.is_amd:
            torch.version.cuda, torch.version.hip = None, "7.1"
        with tensors.install(card):
            self._engine.import_as_on_gpu()
        gc.freeze()
        gc.unfreeze = lambda: None
        gc.enable()

    def rehearse(self, folder, flags, vram_bytes, ram_bytes, after_loading=lambda layers: None):
        """Once in a process: starts the server, and sends one long prompt and then a full batch of short ones.

        It raises whatever would stop a real one.
        """
        from rehearsal import hollow_checkpoint, plugin, store

        card, has_weights = self._card, any(Path(folder).glob("*.safetensors"))
        card.properties.total_memory = vram_bytes
        models = plugin.install(card, self._runtime, ram_bytes, after_loading)
        self._runtime.synchronize()
        with tempfile.TemporaryDirectory() as scratch, tensors.OnPaper(card):
            self._engine.adapt(card)
            store.install(Path(scratch, "store"), has_weights)
            if not has_weights:
                hollow_checkpoint.install()
                self._engine.fill_stand_ins_with(functools.partial(hollow_checkpoint.fill, card))
            model = folder if has_weights else _without_own_code(Path(folder), Path(scratch))
            server = self._engine.Server(str(model), flags, has_weights, Path(scratch))
            longest = min(server.context - 16, _LONGEST_PROMPT)
            server.generate([[5] * longest], 1, most_steps=longest // _LEAST_CHUNK + 16)
            asleep = self._sleep_and_wake(server) if server.may_sleep else None
            server.generate([[6 + each] * 4 for each in range(min(server.requests, 256))], 3, most_steps=64)
            self._runtime.synchronize()
        if idle := sum(not hasattr(layer, "has_run") for model in models for layer in model):
            raise RuntimeError(f"the engine goes round {idle} of the layers that the plugin has taken over")
        return Report.of(card, server, models, asleep)

    def _sleep_and_wake(self, server):
        """Returns the VRAM that the plugin keeps meanwhile. The engine's own is not given back."""
        server.sleep()
        kept = self._card.emulator.device_bytes
        server.wake()
        return kept


def _without_own_code(folder, scratch):
    """A config may name Python files that are not beside it. The engines have classes of their own for such models."""

    def stripped(values):
        return {key: value for key, value in values.items() if key != "auto_map"}

    (copy := scratch / folder.name).mkdir()
    for path in folder.glob("*.json"):
        (copy / path.name).write_text(json.dumps(json.loads(path.read_bytes(), object_hook=stripped)))
    return copy
