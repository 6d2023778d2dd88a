"""What would make a plan fit. Each remedy is enough by itself, since it has been planned."""

import bisect
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe_plugin.model.gguf_pairing import is_known_to_be_rescaled
from moe_plugin.planning.plan import Plan, make_plan
from moe_plugin.planning.request import Store
from moe_plugin.util.log import format_bytes

_GIB = 1 << 30
_MOST_VRAM_GIB = 192
_LEAST_CONTEXT = 1024
_CHANGES = {"dense": "dense weights in fp8", "kv_cache": "a KV cache in fp8", "context": "a shorter context"}
_GGUF_BITS = {"Q4_K": 4.5, "Q3_K": 3.4375, "Q2_K": 2.625, "IQ2_XXS": 2.0625}


def remedies(plan: Plan) -> list[str]:
    if plan.fits:
        return []
    ram, vram = (math.ceil(budget.needed / _GIB) for budget in (plan.ram, plan.vram))
    disk = f" and {math.ceil(plan.disk.needed / _GIB)} GiB of disk" if plan.disk.short else ""
    return list(_single_changes(plan)) or [f"{ram} GiB of RAM together with {vram} GiB of VRAM{disk}"]


def _single_changes(plan: Plan) -> Iterator[str]:
    """Yield each change to the machine or the request that makes the plan fit."""
    request = plan.request

    def fits(**changes: Any) -> bool:
        with contextlib.suppress(ValueError):  # of a change that the model does not allow
            return make_plan(dataclasses.replace(request, **changes)).fits
        return False

    def fits_with_vram(gib: int) -> bool:
        return fits(gpus=tuple(max(size, gib * _GIB) for size in request.gpus or [0] * request.workers))

    ram = math.ceil(plan.ram.needed / _GIB)
    if fits(ram=ram * _GIB):
        yield f"{ram} GiB of RAM"
    on_disk = sum(layer.packed_bytes for layer in plan.routed)
    if fits(store=Store(Path(), on_disk)):
        what = "a drive with room" if request.store else "the experts that do not fit on disk"
        yield f"{what}: --store DIR, with {format_bytes(on_disk)} free"
    if fits_with_vram(_MOST_VRAM_GIB):
        vram = 1 + bisect.bisect(range(1, _MOST_VRAM_GIB), False, key=fits_with_vram)
        least = "at least " if request.has_unequal_gpus else ""
        yield f"{least}{vram} GiB of VRAM{' on each GPU' if request.workers > 1 else ''}"
    context = next((tokens for tokens in _contexts(plan) if fits(context=tokens)), None)
    if context:
        yield f"a shorter context: --context {context}"
    if request.drafts and fits(drafts=False):
        yield "no draft: drop --draft"
    yield from _engine_quantizing(plan, fits)
    if len(set(request.gpus)) == 1 and request.stages == 1:
        for ranks in range(request.ranks + 1, 9):
            if fits(ranks=ranks, gpus=request.gpus[:1] * ranks):
                yield f"{ranks} such GPUs: --tp {ranks}"
                break
    format = next((name for name in ("int8", "int4") if fits(quantize=name)), None)
    if format:
        yield f"experts quantized while loading: --quantize {format}"
    elif not is_known_to_be_rescaled(request.model):
        yield from _smaller_gguf(plan, fits)
    if request.gpus and fits(gpus=()):
        yield "the CPU alone, with an engine built for it: --vram 0"


def _smaller_gguf(plan: Plan, fits: Callable[..., bool]) -> Iterator[str]:
    """Yield the largest GGUF format of experts that would fit, if any does."""
    kind = next((name for name, bits in _GGUF_BITS.items() if fits(**_as_gguf(plan, bits))), None)
    if kind:
        size = f"experts of {_GGUF_BITS[kind]:.1f} bits a weight, such as {kind}"
        yield f"{size}, from a GGUF file that was made from this very model: --gguf FILE"


def _engine_quantizing(plan: Plan, fits: Callable[..., bool]) -> Iterator[str]:
    """Yield fp8 for the KV cache or for the dense weights, or else for both, or else that with a shorter context."""
    dense = {} if plan.request.dense else {"dense": "fp8"}
    cache = {} if plan.request.kv_cache else {"kv_cache": "fp8"}
    enough = [changes for changes in (cache, dense) if changes and fits(**changes)]
    contexts = ({"context": tokens} if tokens < plan.request.context else {} for tokens in _contexts(plan))
    combined = (changes | context for context in contexts for changes in (dense | cache, cache) if changes)
    fitting = (changes for changes in combined if fits(**changes))
    for changes in enough or itertools.islice(fitting, 1):
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
        yield f"{', '.join(_CHANGES[name] for name in changes)}: {flags}"


def _contexts(plan: Plan) -> list[int]:
    """Return the context that was asked for, and then shorter ones."""
    context = plan.request.context
    return [context, *(_LEAST_CONTEXT << shift for shift in reversed(range((context // _LEAST_CONTEXT).bit_length())))]


def _as_gguf(plan: Plan, bits: float) -> dict[str, Any]:
    """Return the changes to a request that give its experts so many bits a weight."""
    model = plan.request.model
    sizes = (int(shape.count * shape.weights * bits / 8) for shape in plan.request.shapes)
    layers = zip(model.weights.routed, sizes, strict=False)  # a draft's follow, and stay as they are
    routed = [dataclasses.replace(layer, source_bytes=size, packed_bytes=size) for layer, size in layers]
    smaller = dataclasses.replace(model.weights, routed=routed)
    return {"model": dataclasses.replace(model, weights=smaller), "quantize": None}
