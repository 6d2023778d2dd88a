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
_MOST_VRAM_GIB, _LEAST_CONTEXT = 192, 1024
_CHANGES = {"dense": "dense weights in fp8", "kv_cache": "a KV cache in fp8", "context": "a shorter context"}
_GGUF_BITS = {"Q4_K": 4.5, "Q3_K": 3.4375, "Q2_K": 2.625, "IQ2_XXS": 2.0625}


def remedies(plan: Plan) -> list[str]:
    if plan.fits:
        return []
    ram, vram = (math.ceil(budget.needed / _GIB) for budget in (plan.ram, plan.vram))
    disk = f" and {math.ceil(plan.disk.needed / _GIB)} GiB of disk" * bool(plan.disk.short)
    return list(_single_changes(plan)) or [f"{ram} GiB of RAM together with {vram} GiB of VRAM{disk}"]


def _single_changes(plan: Plan) -> Iterator[str]:
    request = plan.request

    def fits(**changes: Any) -> bool:
        with contextlib.suppress(ValueError):  # of a change that the model does not allow
            return make_plan(dataclasses.replace(request, **changes)).fits
        return False

    def fits_with_vram(gib: int) -> bool:
        return fits(gpus=tuple(max(each, gib * _GIB) for each in request.gpus or [0] * request.workers))

    if fits(ram=(ram := math.ceil(plan.ram.needed / _GIB)) * _GIB):
        yield f"{ram} GiB of RAM"
    if fits(store=Store(Path(), on_disk := sum(layer.held for layer in plan.routed))):
        what = "a drive with room" if request.store else "the experts that do not fit on disk"
        yield f"{what}: --store DIR, with {format_bytes(on_disk)} free"
    if fits_with_vram(_MOST_VRAM_GIB):
        vram = 1 + bisect.bisect(range(1, _MOST_VRAM_GIB), False, key=fits_with_vram)
        least = "at least " * request.has_unequal_gpus
        yield f"{least}{vram} GiB of VRAM{' on each GPU' if request.workers > 1 else ''}"
    if context := next((each for each in _contexts(plan) if fits(context=each)), None):
        yield f"a shorter context: --context {context}"
    if request.drafts and fits(drafts=False):
        yield "no draft: drop --draft"
    yield from _engine_quantizing(plan, fits)
    more = range(request.ranks + 1, 9) if len(set(request.gpus)) == request.stages == 1 else ()
    if ranks := next((each for each in more if fits(ranks=each, gpus=request.gpus[:1] * each)), None):
        yield f"{ranks} such GPUs: --tp {ranks}"
    if format := next((each for each in ("int8", "int4") if fits(quantize=each)), None):
        yield f"experts quantized while loading: --quantize {format}"
    elif not is_known_to_be_rescaled(request.model):
        yield from _smaller_gguf(plan, fits)
    if request.gpus and fits(gpus=()):
        yield "the CPU alone, with an engine built for it: --vram 0"


def _smaller_gguf(plan: Plan, fits: Callable[..., bool]) -> Iterator[str]:
    if kind := next((name for name, bits in _GGUF_BITS.items() if fits(**_as_gguf(plan, bits))), None):
        size = f"experts of {_GGUF_BITS[kind]:.1f} bits a weight, such as {kind}"
        yield f"{size}, from a GGUF file that was made from this very model: --gguf FILE"


def _engine_quantizing(plan: Plan, fits: Callable[..., bool]) -> Iterator[str]:
    """Either of the engine's two, or else both, or else both with a shorter context."""
    dense, cache = ({name: "fp8"} if not getattr(plan.request, name) else {} for name in ("dense", "kv_cache"))
    enough = [changes for changes in (cache, dense) if changes and fits(**changes)]
    contexts = ({"context": each} if each < plan.request.context else {} for each in _contexts(plan))
    combined = (changes | context for context in contexts for changes in (dense | cache, cache) if changes)
    for changes in enough or itertools.islice((each for each in combined if fits(**each)), 1):
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
        yield f"{', '.join(_CHANGES[name] for name in changes)}: {flags}"


def _contexts(plan: Plan) -> list[int]:
    """The one that was asked for, and then shorter ones."""
    context = plan.request.context
    return [context, *(_LEAST_CONTEXT << shift for shift in reversed(range((context // _LEAST_CONTEXT).bit_length())))]


def _as_gguf(plan: Plan, bits: float) -> dict[str, Any]:
    model = plan.request.model
    sizes = (int(shape.count * shape.weights * bits / 8) for shape in plan.request.shapes)
    layers = zip(model.weights.routed, sizes, strict=False)  # a draft's follow, and stay as they are
    routed = [dataclasses.replace(layer, stored=size, held=size) for layer, size in layers]
    smaller = dataclasses.replace(model.weights, routed=routed)
    return {"model": dataclasses.replace(model, weights=smaller), "quantize": None}
