"""Layers whose experts come from a store: built by hand on any back end, or loaded as an engine would."""

import ctypes
import dataclasses
import gc
import itertools
import json
import os
import signal
import threading
from pathlib import Path

from typer.testing import CliRunner

from moe_plugin import Activation
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import build_from_store, pack_and_build
from moe_plugin.backends.cpu.backend import CpuBackend
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.packing.experts import records
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.location import Location
from moe_plugin.cli import app
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.serving.store import layers as stored_layers
from moe_plugin.storage.store import layer_file, pager
from moe_plugin.storage.store.budget import Slots
from moe_plugin.storage.store.origin import Origin
from support.serving.loading import Checkpoint
from support.serving.scraping import once


class Paged:
    """`layers` run from files in `folder`, with `slots` each. `whole` are the same with every expert in RAM."""

    def __init__(self, layers, folder, slots, ring=2, backend=None, held=(), split=Split.FIXED, **options):
        backend, options = backend or CpuBackend.open(), Options(**{"threads": 2, **options})
        definitions = list(map(_definition, layers))
        builders = [backend.prepare(configure(each, options), split) for each in definitions]
        configs = [builder.config for builder in builders]
        self.files = [
            _written(folder / f"layer-{index}.experts", *pair)
            for index, pair in enumerate(zip(definitions, configs, strict=True))
        ]
        layouts, counts = [config.layout for config in configs], Slots([slots] * len(layers), ring)
        on_host = pager.page(self.files, layouts, counts, options.cores.by_node)
        self.layers = [build_from_store(*each, held) for each in zip(builders, self.files, on_host, strict=True)]
        self.whole = [pack_and_build(*pair, held) for pair in zip(builders, definitions, strict=True)]
        self.pager = on_host[0].pager

    def in_ram(self, index=0):
        on_host = self.layers[index].on_host
        held = [expert for expert in on_host.experts if on_host.hold(expert)]
        for expert in held:
            on_host.release(expert)
        return held

    def experts_read(self):
        settle(self.pager)
        return [
            layer.usage().disk_bytes // file.record_bytes for layer, file in zip(self.layers, self.files, strict=True)
        ]


def settle(pager):
    once(lambda is_reading: not is_reading, pager.is_reading, pause=0.002)


def _definition(layer):
    gate, up, down = (name in layer.samples and layer.samples[name].weight() for name in ("gate", "up", "down"))
    return LayerDefinition(gate or None, up, down, Activation(layer.activation), layer.weight_on_input)


def _written(path, definition, config):
    description = layer_file.Description(
        layout_version=layer_file.LAYOUT_VERSION,
        model="a test's",
        share="whole",
        origin=Origin.of("nowhere", []),
        recipe="",
        rounded_to=None,
        projections=(),
        record_bytes=config.layout.record_bytes,
    )
    layer_file.write(path, description, records(definition, config))
    return layer_file.LayerFile(path)


def command(*words):
    """Runs `moe-plugin store`, and returns its status and its JSON."""
    result = CliRunner().invoke(app, ["store", *map(str, words), "--json"])
    return result.exit_code, json.loads(result.stdout)


def closed_entries(store):
    """Lists the entries once none is in use. Background threads let go of a freed model's files a moment later."""

    def listed():
        gc.collect()
        return command("list", store)[1]["entries"]

    return once(lambda entries: not any(entry["in_use"] for entry in entries), listed, pause=0.02)


def flip_a_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 16]))


class Drive:
    """Stands in for pread. Reads wait while it is not `running`, and fail with `errno` if that is set.

    Each of `faults` is applied to one read in turn. It takes the buffer's address and the count, and returns a count.
    """

    _signature = ctypes.CFUNCTYPE(
        ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long, use_errno=True
    )
    _all = []  # noqa: RUF012  # a reader may outlast its test

    def __init__(self, monkeypatch):
        self.running, self.errno, self.reads = threading.Event(), 0, []
        self.faults = []
        self.running.set()
        self._stock, self._callback = self._signature(pager.READ), self._signature(self._read)
        self._all.append(self)
        monkeypatch.setattr(pager, "READ", ctypes.cast(self._callback, ctypes.c_void_p).value)

    def _read(self, descriptor, buffer, size, offset):
        self.reads.append((descriptor, offset))
        self.running.wait()
        ctypes.set_errno(self.errno)
        count = -1 if self.errno else self._stock(descriptor, buffer, size, offset)
        return self.faults.pop(0)(buffer, count) if self.faults else count


class Model:
    """Three layers with one checkpoint's tensors, and a folder whose files only stand for them."""

    def __init__(self, folder, dialect="ct-int4", **options):
        self.checkpoint, self.folder, self.store = Checkpoint(dialect, **options), folder / "model", folder / "store"
        self.weights, self.batch = self.folder / "model.safetensors", self.checkpoint.layer.batch(5)
        self.location = Location(str(self.folder))
        if not self.folder.exists():
            self.folder.mkdir()
            self.weights.write_bytes(b"weights")

    @property
    def files(self):
        return sorted(self.store.glob("*/*.experts"))

    def declare(self, shard=None, options=None, engine=None, names="model.layers.{}.mlp.experts", **settings):
        settings = Settings(**{"placement": "cpu", "store": self.store, **settings})
        loader = Loader(settings, options, engine, self.location)
        for index in range(3):
            own = dataclasses.replace(self.checkpoint.shard, name=names.format(index), **shard or {})
            loader.declare(own, CheckpointExperts(own).declared)
        return loader

    def load(self, loader):
        loader.prepare()
        self.found = sum(layer.is_in_store for layer in loader.layers)
        for layer in loader.layers:
            if layer.parameters:
                self.checkpoint.load(layer)
        loader.report()
        return [layer.experts for layer in loader.layers]

    def serve(self, **arguments):
        """Sets `found` to the number of layers that the store had."""
        return self.load(self.declare(**arguments))

    def pack(self):
        """Fills the store, and waits for that server's reads to end. It would remove a file that it found damaged."""
        settle(self.serve()[0].on_host.pager)


def serve_until_killed(folder, point, count):
    """The process kills itself at that call of os.fsync or of Path.replace on a layer's file, or at that expert."""
    model, calls = Model(folder), itertools.count(1)
    loader = model.declare()

    def pass_or_die(value=None):
        if next(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    if point == "records":
        stored_layers.records = lambda *arguments: map(pass_or_die, records(*arguments))
    else:
        stock = getattr(owner := os if point == "fsync" else Path, point)

        def counted(file, *others):
            name = os.readlink(f"/proc/self/fd/{file}") if point == "fsync" else str(file)  # noqa: PTH115
            if ".experts" in name:
                pass_or_die()
            return stock(file, *others)

        setattr(owner, point, counted)
    model.load(loader)
