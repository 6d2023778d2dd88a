"""Prints a plan as text."""

from collections.abc import Collection, Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from moe_plugin.model.sizes import EXPERTS
from moe_plugin.planning.gpus import Card
from moe_plugin.planning.plan import Plan
from moe_plugin.planning.speed import Estimate
from moe_plugin.util.budget import Budget
from moe_plugin.util.log import format_bytes


def print_plan(plan: Plan, report: dict[str, Any]) -> None:
    budgets = {"RAM": plan.ram}
    if _cards_differ(plan):
        budgets |= {f"VRAM of GPU {index}": card.vram for index, card in enumerate(plan.cards)}
    elif plan.cards:
        budgets["VRAM of each GPU" if len(plan.cards) > 1 else "VRAM"] = plan.vram
    if plan.request.store:
        budgets["disk"] = plan.disk
    print(
        "{model}, from its {basis}\n{moe_layers} MoE layers of {experts} experts in {format}: ".format(**report)
        + f"{format_bytes(report['expert_bytes'])} as stored. Context: {report['context']} tokens, for "
        + ("one request.\n" if report["requests"] == 1 else f"up to {report['requests']} requests together.\n")
    )
    Console().print(_table(budgets, report["guessed"]))
    if plan.fits:
        print(f"\nIt fits{_parallelism(plan)}. {_arrangement(plan)}")
        if plan.bytes_only_on_disk:
            print(f"{plan.bytes_only_on_disk / plan.disk.needed:.0%} of the experts are read from disk when needed.")
    else:
        lacks = [f"{format_bytes(budget.short)} of {name}" for name, budget in budgets.items() if budget.short]
        choice = " any one of" if len(report["remedies"]) > 1 else ""
        print(f"\nIt does not fit: it lacks {' and '.join(lacks)}. It would with{choice}:")
        print("".join(f"  - {remedy}\n" for remedy in report["remedies"]), end="")
    if report["decode_estimate"]:
        print(_decode_speed(plan, report["decode_estimate"]))
    prefill = report["prefill_estimate"]
    if prefill:
        print(
            f"Prefill speed, an estimate: about {prefill.tokens_per_s:.0f} tokens/s in chunks of "
            f"{report['prefill_chunk']}, if PCIe carries {prefill.assumed_link_gb_per_s:.0f} GB/s and the GPU does "
            f"{prefill.assumed_gpu_top_per_s:.0f} Top/s."
        )
    print("".join(f"{note}\n" for note in report["notes"]))
    print(report["command"] if plan.fits else f"With the memory that it lacks:\n{report['command']}")


def _decode_speed(plan: Plan, estimate: Estimate) -> str:
    """Return a sentence with the estimate, and the rates that it rests on."""
    rates = []
    if plan.placement != "gpu":
        rates.append(f"{estimate.measured_cpu_gb_per_s:.0f} GB/s measured on this CPU")
    if estimate.assumed_gpu_gb_per_s:
        rates.append(f"{estimate.assumed_gpu_gb_per_s:.0f} GB/s assumed for a GPU")
    disk = estimate.measured_disk_gb_per_s
    if disk:
        rates.append(f"{disk:.1f} GB/s measured on that drive, if no expert is hotter than another")
    bound = "about" if disk or plan.work.draft else "up to"
    return (
        f"Decode speed, an estimate: {bound} {estimate.tokens_per_s:.1f} tokens/s for one request, from "
        f"{' and '.join(rates)}."
    )


def _table(budgets: dict[str, Budget], guessed: Collection[str]) -> Table:
    """Return a table with a column for each kind of memory, and a row for each need."""
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in budgets:
        table.add_column(name, justify="right")
    for name in dict.fromkeys(name for budget in reversed(budgets.values()) for name in budget.needs):
        sizes = [budget.needs.get(name) for budget in budgets.values()]
        if any(sizes):
            label = f"{name}, a guess" if name in guessed else name
            table.add_row(label, *(format_bytes(size) if size else "" for size in sizes))
    for name in ("needed", "available"):
        table.add_row(name, *(format_bytes(getattr(budget, name)) for budget in budgets.values()), style="bold")
    return table


def _arrangement(plan: Plan) -> str:
    """Return a sentence or two on where the experts are."""
    if plan.placement == "gpu":
        return "The GPUs hold every expert." if len(plan.cards) > 1 else "The GPU holds every expert."
    if plan.placement == "cpu":
        return "The CPU runs every expert." if plan.cards else "With no GPU, the CPU runs the whole model."
    copies = "RAM holds them all, so that hot ones can move" if plan.adapts else "RAM has room only for the others"
    if plan.ram.needs[EXPERTS] < plan.disk.needed:
        copies = "RAM keeps the busiest of the others"
    if _cards_differ(plan):
        return f"The GPUs hold about {_joined(map(_mean_experts, plan.cards))} experts of each layer. {copies}."
    return f"The GPU holds about {_mean_experts(plan.cards[0])} experts of each layer. {copies}."


def _cards_differ(plan: Plan) -> bool:
    return plan.request.has_unequal_gpus or plan.request.stages > 1


def _mean_experts(card: Card) -> str:
    return f"{sum(card.gpu_experts) / max(len(card.gpu_experts), 1):.1f}"


def _parallelism(plan: Plan) -> str:
    if plan.request.stages > 1:
        return f" as a pipeline of {_joined(str(len(stage[0].layers)) for stage in plan.stages)} layers"
    return " with tensor parallelism" if plan.request.ranks > 1 else ""


def _joined(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}"
