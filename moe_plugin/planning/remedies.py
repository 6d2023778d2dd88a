"""What would make a plan fit. Each remedy is enough by itself, since it has been planned."""

import bisect
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from moe_plugin.planning.plan import Plan, make_plan

_GIB = 1 << 30
_MOST_VRAM_GIB, _LEAST_CONTEXT = 192, 1024
_GGUF_BITS = {"Q4_K": 4.5, "Q3_K": 3.4375, "Q2_K": 2.625, "IQ2_XXS": 2.0625}


def remedies(plan: Plan) -> list[str]:
    if plan.fits:
        return []
    ram, vram = (math.ceil(budget.needed / _GIB) for budget in (plan.ram, plan.vram))
    return list(_single_changes(plan)) or [f"{ram} GiB of RAM together with {vram} GiB of VRAM"]


def _single_changes(plan: Plan) -> Iterator[str]:
    request = plan.request

    def fits(**changes: Any) -> bool:
        with contextlib.suppress(ValueError):  # of a change that the model does not allow
            return make_plan(dataclasses.replace(request, **changes)).fits
        return False

    if fits(ram=(ram := math.ceil(plan.ram.needed / _GIB)) * _GIB):
        yield f"{ram} GiB of RAM"
    if fits(vram=_MOST_VRAM_GIB * _GIB):
        vram = 1 + bisect.bisect(range(1, _MOST_VRAM_GIB), False, key=lambda size: fits(vram=size * _GIB))
        yield f"{vram} GiB of VRAM{' on each GPU' if request.ranks > 1 else ''}"
    shorter = (_LEAST_CONTEXT << shift for shift in reversed(range((request.context // _LEAST_CONTEXT).bit_length())))
    if context := next((each for each in shorter if fits(context=each)), None):
        yield f"a shorter context: --context {context}"
    if request.vram and (ranks := next((each for each in range(request.ranks + 1, 9) if fits(ranks=each)), None)):
        yield f"{ranks} such GPUs: --tp {ranks}"
    if format := next((each for each in ("int8", "int4") if fits(quantize=each)), None):
        yield f"experts quantized while loading: --quantize {format}"
    elif kind := next((name for name, bits in _GGUF_BITS.items() if fits(**_as_gguf(plan, bits))), None):
        yield f"experts of {_GGUF_BITS[kind]:.1f} bits a weight, such as {kind}, from a GGUF file: --gguf FILE"
    if request.vram and fits(vram=0):
        yield "the CPU alone, with an engine built for it: --vram 0"


def _as_gguf(plan: Plan, bits: float) -> dict[str, Any]:
    model = plan.request.model
    weights = model.architecture.config.experts * sum(map(math.prod, model.architecture.expert_matrices.values()))
    size = int(weights * bits / 8)
    banks = [dataclasses.replace(bank, stored=size, held=size) for bank in plan.banks]
    smaller = dataclasses.replace(model.weights, banks=banks)
    return {"model": dataclasses.replace(model, weights=smaller), "quantize": None}
