"""The store in a rehearsal. It lies in a scratch folder, whatever --moe-store says, and RAM is not filled from it."""

import contextlib
import ctypes
import os
from types import SimpleNamespace

from moe_plugin.serving.store import layers as stored_layers
from moe_plugin.serving.store.loaded_files import LoadedFiles
from moe_plugin.storage.store import entry, layer_file
from moe_plugin.storage.store.pager import Pager


def install(folder, has_weights):
    stock_init = stored_layers.StoredLayers.__init__
    stored_layers.StoredLayers.__init__ = lambda self, _, *others: stock_init(self, folder, *others)
    Pager.start_filling = lambda *_: None
    if not has_weights:
        # There is no file to hash, or only a hollow GGUF file, which may be too large to read.
        stored_layers.LoadedFiles = lambda store, location, *_: LoadedFiles(store, location, (), is_made_up=True)
        _write_experts_as_holes()


def _write_experts_as_holes():
    """Holes read as zeros and take no room, so any model's store fits."""
    stock_replacing = layer_file.replacing

    def zeros(definition, config):
        record = ctypes.create_string_buffer(config.layout.record_bytes)
        yield from [ctypes.addressof(record)] * definition.experts

    @contextlib.contextmanager
    def replacing(path):
        with stock_replacing(path) as file:

            def write(data):
                return file.seek(len(data), os.SEEK_CUR) if isinstance(data, ctypes.Array) else file.write(data)

            yield SimpleNamespace(write=write, flush=file.flush, fileno=file.fileno)

    stored_layers.records, layer_file.replacing, entry.require_room = zeros, replacing, lambda *_: None
