"""Notes on the options that would make a plan better, and on what its command still needs."""

import contextlib
import dataclasses
from collections.abc import Iterator

from moe_plugin.planning import speed
from moe_plugin.planning.choice import make_plan
from moe_plugin.planning.plan import PREFIX_CACHE, Plan
from moe_plugin.planning.remedies import roomy_store
from moe_plugin.util.log import format_bytes

_WORTHWHILE_GAIN = 1.1


def advice(plan: Plan) -> Iterator[str]:
    """Yield the notes that follow a plan."""
    request = plan.request
    engine = request.engine
    if plan.fits:
        yield from _on_a_store(plan)
        yield from _on_a_draft(plan)
    prefix_cache = plan.ram.needs.get(PREFIX_CACHE)
    if prefix_cache and engine.keeps_prefix_cache_in_shared_memory and request.shared_memory is None:
        yield f"{engine.title} keeps the {PREFIX_CACHE} in /dev/shm, which needs {format_bytes(prefix_cache)} free."
    if not request.parsers.tools:
        yield f"No parser is known for this model's tool calls. If {engine.title} has one, add --tool-call-parser."


def _on_a_store(plan: Plan) -> Iterator[str]:
    """Yield a note if RAM is too small for the GPU's experts to adapt, and a store would let them."""
    if plan.placement != "hybrid" or plan.adapts or plan.request.store:
        return
    store = roomy_store(plan)
    with contextlib.suppress(ValueError):  # of an option that rules a store out
        stored = make_plan(dataclasses.replace(plan.request, store=store))
        if stored.fits and stored.adapts:
            yield (
                f"Better than --moe-adapt off: with --store DIR, and {format_bytes(store.room)} free there, the "
                "busiest experts can move to the GPU."
            )


def _on_a_draft(plan: Plan) -> Iterator[str]:
    """Yield how a draft changes the speed of decode: if it was asked for, or else if it would gain much."""
    request = plan.request
    try:
        other = make_plan(dataclasses.replace(request, drafts=not request.drafts))
    except ValueError:  # of a model that has no draft
        return
    if not other.fits:
        return
    drafting, plain = (plan, other) if request.drafts else (other, plan)
    gain = speed.decode_tokens_per_s(drafting) / speed.decode_tokens_per_s(plain)
    effect = (
        f"decodes about {gain:.2f} times as fast, if {speed.ASSUMED_ACCEPTANCE:.0%} of its tokens are accepted and the "
        f"CPU reads {speed.ASSUMED_CPU_GB_PER_S:.0f} GB/s"
    )
    if not request.drafts:
        if gain >= _WORTHWHILE_GAIN:
            yield f"With --draft, the model's MTP layer {effect}."
    elif gain > 1:
        yield f"A draft of {plan.work.draft_tokens} {effect}."
    else:
        yield f"The draft would lose, since wider steps read more experts: it {effect}. Drop --draft."
