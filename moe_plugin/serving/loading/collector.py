"""Holds a layer's tensors from the arrival of the first until the last, and knows which are still missing."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping

import torch

from moe_plugin.checkpoint.tensors import have_same_bits
from moe_plugin.serving.stand_in import StandIn
from moe_plugin.util.checks import FLOAT_DTYPES
from moe_plugin.util.errors import PluginError

Region = tuple[tuple[int, ...], tuple[int, ...], int]  # the arguments of as_strided
# The tensors of the layer that was packed last, by name. The next reuses them, since fresh pages are slow to come by.
Spare = dict[str, torch.Tensor]
# Some loaders write from many threads. One lock for all layers keeps them from running ahead while one is packed.
_bookkeeping = threading.Lock()
OnComplete = Callable[[dict[str, torch.Tensor]], None]


class Collector:
    """Gathers one layer's tensors, piece by piece. `declared` holds their shapes, as contiguous meta tensors."""

    def __init__(self, layer: str, declared: Mapping[str, torch.Tensor], spare: Spare) -> None:
        self._layer = layer
        self._declared = declared
        self._spare = spare
        self._tensors: dict[str, torch.Tensor] = {}
        self._written: dict[str, set[Region]] = {name: set() for name in declared}
        self._begun: dict[str, set[Region]] = {name: set() for name in declared}  # with those still being copied
        self._shapes: dict[str, set[tuple[int, ...]]] = {name: set() for name in declared}  # of those regions
        self._missing = {name: tensor.numel() for name, tensor in declared.items()}
        self.is_complete = False
        self.has_rounded = False  # fp32 weights, to the type that the engine declared

    def stand_in(self, name: str, on_complete: OnComplete) -> StandIn:
        """Return what the engine's loader is to write this tensor to.

        If a write to it completes the layer, `on_complete` gets all the tensors, and may not keep them.
        """
        return StandIn(self._declared[name], functools.partial(self._write, name, on_complete))

    def unwritten(self) -> tuple[str, torch.Tensor]:
        """Return the first incomplete tensor's name, and a mask of the elements that it lacks."""
        name = next(name for name, missing in self._missing.items() if missing)
        return name, self._outside(name, self._written[name])

    def _outside(self, name: str, regions: Iterable[Region]) -> torch.Tensor:
        """Return a mask of a tensor's elements that lie in none of the regions."""
        mask = torch.ones(self._declared[name].shape, dtype=torch.bool, device="cpu")
        for region in regions:
            mask.as_strided(*region).fill_(False)
        return mask

    def _write(self, name: str, on_complete: OnComplete, view: torch.Tensor, value: torch.Tensor) -> None:
        """Copy a value into the region that `view` covers, and hand the layer on if that completes it."""
        region = (tuple(view.shape), view.stride(), int(view.storage_offset()))
        with _bookkeeping:
            self._refuse_reloading(name)
            target = self._destination(name, view, value).as_strided(*region)
            value = value.view_as(view) if value.dim() == 1 else value  # some quantizers' scales of rows are flat
            if region in self._written[name] and have_same_bits(target, torch.empty_like(target).copy_(value)):
                return
            self._claim(name, region)
        target.copy_(value)
        with _bookkeeping:
            self._written[name].add(region)
            self._missing[name] -= view.numel()
            if not any(self._missing.values()):
                tensors = self._tensors
                self._tensors = {}
                self.is_complete = True
                self._written.clear()
                self._begun.clear()
                on_complete(tensors)
                self._spare.clear()
                self._spare.update(tensors)

    def _claim(self, name: str, region: Region) -> None:
        """Raise if any of a region has had a write. Engines cut pieces of one shape so that they do not overlap."""
        begun = self._begun[name]
        shapes = self._shapes[name]
        shapes.add(region[0])
        if region in begun or (len(shapes) > 1 and not self._outside(name, begun).as_strided(*region).all()):
            expert = region[2] // self._declared[name].stride(0)
            raise PluginError(
                f"moe-plugin: {self._layer} got {name} twice for expert {expert} of this rank, and cannot tell which "
                "counts. Remove the stale tensor from the checkpoint."
            )
        begun.add(region)

    def _refuse_reloading(self, name: str) -> None:
        if self.is_complete:
            raise PluginError(
                f"moe-plugin: {self._layer} got {name} again after it was packed. Weights cannot be reloaded: restart "
                "the server, and check that the checkpoint's folder holds each tensor once."
            )

    def _destination(self, name: str, view: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Return the tensor that a value is to be copied into, or raise if the value does not fit it."""
        declared = self._declared[name]
        fits = value.numel() == view.numel() and view.element_size() == declared.element_size()
        if not fits or not _keeps_its_meaning(name, value.dtype, view.dtype):
            raise PluginError(
                f"moe-plugin: {self._layer} expected a piece of {name} of shape {list(view.shape)}, got "
                f"{list(value.shape)}{'' if not fits else f' of {value.dtype} in place of {view.dtype}'}. "
                "The checkpoint does not match its config.json: correct that, or use another checkpoint."
            )
        if name not in self._tensors:
            self._tensors[name] = self._allocate(name, self._dtype(name, value))
        tensor = self._tensors[name]
        if tensor.dtype != self._dtype(name, value):
            raise PluginError(
                f"moe-plugin: {self._layer} has {name} both as {tensor.dtype} and as {value.dtype}. "
                "Save the checkpoint again, with one type for all experts of a layer."
            )
        return tensor if view.dtype == declared.dtype else tensor.view(view.dtype)

    def _allocate(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        shape = self._declared[name].shape
        spare = self._spare.pop(name, None)
        if spare is not None and (spare.shape, spare.dtype) == (shape, dtype):
            return spare
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _dtype(self, name: str, first: torch.Tensor) -> torch.dtype:
        """Return the type in which to hold a tensor. For floats that is the checkpoint's, which loses nothing."""
        declared = self._declared[name].dtype
        if declared not in FLOAT_DTYPES or first.dtype not in FLOAT_DTYPES:
            return declared
        # There is no fp32 format, so such weights are rounded as the engine would round them.
        rounds = first.dtype == torch.float32 and name.endswith("_weight")
        self.has_rounded |= rounds
        return declared if rounds else first.dtype


def _keeps_its_meaning(name: str, stored: torch.dtype, declared: torch.dtype) -> bool:
    """Return whether a copy between these types keeps the values. One between codes and floats would not."""
    if stored.is_floating_point != declared.is_floating_point:
        return False
    if stored.is_floating_point and stored.itemsize == declared.itemsize == 1:
        return stored == declared
    if not stored.is_floating_point or name.endswith("_weight"):
        return stored.itemsize == declared.itemsize or (stored in FLOAT_DTYPES and declared in FLOAT_DTYPES)
    return True
