"""What would make a plan fit. Each remedy has been planned and is enough by itself. Flags come before hardware."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_plugin.model.gguf_pairing import is_known_to_be_rescaled
from moe_plugin.planning.choice import can_fit
from moe_plugin.planning.plan import Plan
from moe_plugin.planning.request import PACKED_DENSE, Request, Store
from moe_plugin.util.log import format_bytes

_GIB = 1 << 30
_MOST_VRAM_GIB = 192
_LEAST_CONTEXT = 1024
_GGUF_BITS = {"Q4_K": 4.5, "Q3_K": 3.4375, "Q2_K": 2.625, "IQ2_XXS": 2.0625}


@dataclass(frozen=True)
class _Change:
    """A change to one option of a request."""

    field: str
    value: Any
    effect: str
    flag: str


def remedies(plan: Plan) -> list[str]:
    """Return the changes that would each make the plan fit, as text. The list is empty if it fits already."""
    if plan.fits:
        return []
    found = [*_flags(plan), *_other_experts(plan), *_hardware(plan)]
    ram, vram = (math.ceil(budget.needed / _GIB) for budget in (plan.ram, plan.vram))
    disk = f" and {math.ceil(plan.disk.needed / _GIB)} GiB of disk" if plan.disk.short else ""
    return found or [f"{ram} GiB of RAM together with {vram} GiB of VRAM{disk}"]


def roomy_store(plan: Plan) -> Store:
    """Return a store that has room for the plan's experts."""
    return Store(Path(), sum(layer.packed_bytes for layer in plan.routed))


def _fits(request: Request, **changes: Any) -> bool:
    """Return whether the request fits once these fields are changed."""
    with contextlib.suppress(ValueError):  # of a change that the model does not allow
        return can_fit(dataclasses.replace(request, **changes))
    return False


def _is_allowed(request: Request, change: _Change) -> bool:
    """Return whether a server would accept the change for this model, whether or not it then fits."""
    try:
        can_fit(dataclasses.replace(request, **{change.field: change.value}))
    except ValueError:
        return False
    return True


def _options(plan: Plan) -> Iterator[list[_Change]]:
    """Yield the changes to each option, the mildest first. The options that cost a user the most come last."""
    request = plan.request
    if request.takes_images and request.model.architecture.config.vision:
        yield [_Change("takes_images", False, "no images", "--text-only")]
    if plan.work.requests > 1:
        yield [_Change("requests", 1, "one request at a time", "--requests 1")]
    if request.drafts:
        yield [_Change("drafts", False, "no draft", "drop --draft")]
    if not request.kv_cache:
        yield [_Change("kv_cache", "fp8", "a KV cache in fp8", "--kv-cache fp8")]
    smaller = PACKED_DENSE[PACKED_DENSE.index(request.dense) + 1 :] if request.dense in PACKED_DENSE else PACKED_DENSE
    yield [_Change("dense", name, f"dense weights in {name}", f"--dense {name}") for name in smaller]
    store = roomy_store(plan)
    effect = "a drive with room" if request.store else "the experts that do not fit on disk"
    yield [_Change("store", store, f"{effect}, with {format_bytes(store.room)} free", "--store DIR")]
    formats = [name for name in ("int8", "int4") if name != request.quantize and request.quantize != "int4"]
    yield [_Change("quantize", name, "experts quantized while loading", f"--quantize {name}") for name in formats]
    contexts = (_LEAST_CONTEXT << shift for shift in reversed(range((request.context // _LEAST_CONTEXT).bit_length())))
    shorter = (tokens for tokens in contexts if tokens < request.context)
    yield [_Change("context", tokens, "a shorter context", f"--context {tokens}") for tokens in shorter]


def _flags(plan: Plan) -> Iterator[str]:
    """Yield each flag that is enough, with its mildest such value, and then flags that are enough only together."""
    request = plan.request

    def fits(changes: Sequence[_Change]) -> bool:
        return _fits(request, **{change.field: change.value for change in changes})

    options = [changes for changes in _options(plan) if changes and _is_allowed(request, changes[-1])]
    chosen = [changes[-1] for changes in options]
    if not fits(chosen):
        return
    for changes in options:
        if fits(changes[-1:]):
            yield _described([next(change for change in changes if fits([change]))])
    for changes in reversed(options):  # take back as much of each as the others allow
        place = chosen.index(changes[-1])
        trials = (chosen[:place] + mild + chosen[place + 1 :] for mild in ([], *([change] for change in changes)))
        chosen = next(filter(fits, trials))
    if len(chosen) > 1:
        yield _described(chosen)


def _described(changes: Sequence[_Change]) -> str:
    flags = sorted((change.flag for change in changes), key=lambda flag: not flag.startswith("--"))
    return f"{'; '.join(change.effect for change in changes)}: {' '.join(flags)}"


def _other_experts(plan: Plan) -> Iterator[str]:
    """Yield the largest GGUF format of experts that would fit, unless they can be quantized while loading."""
    request = plan.request
    if _fits(request, quantize="int4") or is_known_to_be_rescaled(request.model):
        return
    kind = next((name for name, bits in _GGUF_BITS.items() if _fits(request, **_as_gguf(plan, bits))), None)
    if kind:
        size = f"experts of {_GGUF_BITS[kind]:.1f} bits a weight, such as {kind}"
        yield f"{size}, from a GGUF file that was made from this very model: --gguf FILE"


def _hardware(plan: Plan) -> Iterator[str]:
    """Yield each change to the machine that makes the plan fit."""
    request = plan.request

    def fits_with_vram(gib: int) -> bool:
        return _fits(request, gpus=tuple(max(size, gib * _GIB) for size in request.gpus or [0] * request.workers))

    ram = math.ceil(plan.ram.needed / _GIB)
    if _fits(request, ram=ram * _GIB):
        yield f"{ram} GiB of RAM"
    if fits_with_vram(_MOST_VRAM_GIB):
        vram = 1 + bisect.bisect(range(1, _MOST_VRAM_GIB), False, key=fits_with_vram)
        least = "at least " if request.has_unequal_gpus else ""
        yield f"{least}{vram} GiB of VRAM{' on each GPU' if request.workers > 1 else ''}"
    if len(set(request.gpus)) == 1 and request.stages == 1:
        for ranks in range(request.ranks + 1, 9):
            if _fits(request, ranks=ranks, gpus=request.gpus[:1] * ranks):
                yield f"{ranks} such GPUs: --tp {ranks}"
                break
    if request.gpus and _fits(request, gpus=()):
        yield "the CPU alone, with an engine built for it: --vram 0"


def _as_gguf(plan: Plan, bits: float) -> dict[str, Any]:
    """Return the changes to a request that give its experts so many bits a weight."""
    model = plan.request.model
    sizes = (int(shape.count * shape.weights * bits / 8) for shape in plan.request.shapes)
    layers = zip(model.weights.routed, sizes, strict=False)  # a draft's follow, and stay as they are
    routed = [dataclasses.replace(layer, source_bytes=size, packed_bytes=size) for layer, size in layers]
    smaller = dataclasses.replace(model.weights, routed=routed)
    return {"model": dataclasses.replace(model, weights=smaller), "quantize": None}
