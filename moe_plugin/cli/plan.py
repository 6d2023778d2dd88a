import contextlib
import re
import shlex
from collections import Counter
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from moe_plugin.backends import registry
from moe_plugin.checkpoint.gguf_file import GgufError
from moe_plugin.checkpoint.gguf_model import names_gguf, read_gguf_model, with_gguf_experts
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.model import Model, read_model
from moe_plugin.checkpoint.sizes import EXPERTS
from moe_plugin.cli.output import JsonOption, print_json, reporting_errors
from moe_plugin.core.formats import FORMATS
from moe_plugin.engines import ENGINES
from moe_plugin.engines.workload import CONTEXT_BYTES
from moe_plugin.host.memory import available_bytes
from moe_plugin.planning import refusals, speed
from moe_plugin.planning.plan import Plan, make_plan
from moe_plugin.planning.remedies import remedies
from moe_plugin.planning.request import Request, Store
from moe_plugin.storage import drive, entry, upkeep
from moe_plugin.tools.bench.cpu import decode_gb_per_s
from moe_plugin.util.amounts import Amount
from moe_plugin.util.budget import Budget
from moe_plugin.util.checks import check_choice
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes

_USUAL_CONTEXT = 32768


def plan(
    model: Annotated[str, typer.Argument(help="A folder, a Hugging Face name, a GGUF file or REPO:Q4_K_M.")],
    vram: Annotated[str | None, typer.Option(help="Of each GPU, or 0 for none. By default, what is free.")] = None,
    ram: Annotated[str | None, typer.Option(help="Such as 768GiB. By default, what is available.")] = None,
    context: Annotated[str | None, typer.Option(help="Tokens, such as 8192 or 128k. By default, up to 32k.")] = None,
    tp: Annotated[int, typer.Option(min=1, help="The tensor parallel size.")] = 1,
    engine: Annotated[str | None, typer.Option(help="vllm or sglang. By default, the installed one.")] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 or int4, as --moe-quantize.")] = None,
    gguf: Annotated[str | None, typer.Option(help="MODEL's experts in GGUF, as --moe-gguf.")] = None,
    dense: Annotated[str | None, typer.Option(help="fp8, for the engine to quantize 16-bit dense weights.")] = None,
    kv_cache: Annotated[str | None, typer.Option(help="fp8, for a KV cache of half the size.")] = None,
    store: Annotated[str | None, typer.Option(help="A folder for experts on disk, as --moe-store.")] = None,
    draft: Annotated[bool, typer.Option("--draft", help="Also load the layers that predict further tokens.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what goes where, whether it fits, and the command that serves it. No weights are read."""
    with reporting_errors(as_json):
        engine = engine.lower() if engine else _installed_engine()
        check_choice("--engine", engine, ENGINES)
        if quantize:
            check_choice("--quantize", quantize, ("int8", "int4"))
        for flag, value in (("--dense", dense), ("--kv-cache", kv_cache)):
            if value:
                check_choice(flag, value, ("fp8",))
        sizes = (
            available_bytes() if ram is None else _size("--ram", ram),
            _free_vram() if vram is None else _size("--vram", vram),
        )
        tokens, found = None if context is None else _tokens(context), _read(model, gguf)
        usual = min(found.architecture.config.longest_context or _USUAL_CONTEXT, _USUAL_CONTEXT)
        on_disk = _store(store, found, names_ram=ram is not None) if store else None
        made = make_plan(
            Request(found, ENGINES[engine], *sizes, tokens or usual, tp, quantize, dense, kv_cache, on_disk, draft)
        )
    report = _report(made)
    print_json(report) if as_json else _print(made, report)


def _installed_engine() -> str:
    names = list(ENGINES)
    return next((name for name in names if any(metadata.distributions(name=name))), names[0])


def _size(flag: str, text: str) -> int:
    with contextlib.suppress(ValueError):
        if (amount := Amount.parse(text)).unit == "bytes" or amount.value == 0:
            return int(amount.value)
    raise ValueError(f"{flag} {text!r}: expected a size with its unit, such as 24GiB, 24G or 1.5TB")


def _tokens(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,8})\s*([km]?)", re.sub(r"[,_](?=[0-9]{3})", "", text.strip().lower()))
    if not match:
        raise ValueError(f"--context {text!r}: expected a number of tokens, such as 8192 or 128k")
    return int(match[1]) * 1024 ** ("", "k", "m").index(match[2])


def _free_vram() -> int:
    try:
        return (
            registry.backend_class(registry.ENGINES_GPU).open().free_bytes() + CONTEXT_BYTES
        )  # this process has one too
    except PluginError:
        return 0


def _read(model: str, gguf: str | None) -> Model:
    try:
        if gguf:
            return with_gguf_experts(read_model(model), gguf)
        if names_gguf(model):
            return read_gguf_model(model)
        return read_model(model)
    except GgufError as error:
        raise ValueError(str(error).removeprefix("moe-plugin: --moe-gguf ")) from None
    except (OSError, RuntimeError) as error:  # of a path that is too long or forbidden, or of an unknown home
        raise ValueError(f"cannot read the model ({error}). Check the path and its permissions.") from None


def _store(text: str, model: Model, names_ram: bool) -> Store:
    try:
        if (folder := Path(text).expanduser().absolute()).is_file():
            raise ValueError(f"--store {text} is a file. Give a folder.")
        origin = str(model.gguf or Location(model.name).folder())
        listings = map(upkeep.describe, upkeep.entries(folder) if folder.is_dir() else [])
        own = max((each.bytes for each in listings if each.checkpoint == origin), default=0)
        return Store(folder, entry.free_bytes(folder) + own, names_ram)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot read --store {text} ({error}). Check the path and its permissions.") from None


def _report(plan: Plan) -> dict[str, Any]:
    request, model = plan.request, plan.request.model
    config, notes, estimate = model.architecture.config, [*model.notes, *refusals.doubts(request)], None
    if guessed := model.weights.guessed:
        notes.append(
            f"A guess: {' and '.join(guessed)}, which no header gives, and which cannot be worked out from the config "
            "with transformers. Plan from the model's Hugging Face name, or from a folder that has its weights."
        )
    if config.auto_map:
        notes.append("The model comes with code of its own, which --trust-remote-code runs.")
    prefill = None
    try:
        if config.top_k:
            ((commonest, _),) = Counter(layer.format for layer in plan.routed).most_common(1)
            disk = drive.gb_per_s(request.store.folder) if request.store and plan.bytes_only_on_disk else None
            prefill = speed.estimate_prefill(plan, disk)
            estimate = speed.estimate(plan, decode_gb_per_s(FORMATS[commonest]), disk)
    except OSError as error:
        notes.append(f"There is no estimate of speed, since --store cannot be written ({error.strerror}).")
    except PluginError as error:
        notes.append(f"There is no estimate of speed: {error}")
    return {
        "model": model.name,
        "basis": model.basis,
        "guessed": guessed,
        "engine": request.engine.distribution,
        "fits": plan.fits,
        "expert_bytes": sum(layer.stored for layer in model.weights.routed),
        "format": "+".join(dict.fromkeys(layer.format for layer in model.weights.routed)),
        "moe_layers": len(model.weights.routed),
        "experts": config.experts,
        "top_k": config.top_k,
        "context": request.context,
        "tp": request.ranks,
        "placement": plan.placement,
        "adapt": plan.adapts,
        "gpu_experts": min(plan.gpu_experts),
        "prefill_chunk": plan.work.batch_tokens,
        "ram": _sums(plan.ram),
        "vram": _sums(plan.vram),
        "disk": _sums(plan.disk),
        "remedies": remedies(plan),
        "decode_estimate": estimate,
        "prefill_estimate": prefill,
        "command": shlex.join(plan.command),
        "notes": notes,
    }


def _sums(budget: Budget) -> dict[str, Any]:
    parts = {name: size for name, size in budget.needs.items() if size}
    return {"available": budget.available, "needed": budget.needed, "short": budget.short, "parts": parts}


def _print(plan: Plan, report: dict[str, Any]) -> None:
    budgets = {"RAM": plan.ram}
    if plan.request.vram:
        budgets["VRAM of each GPU" if plan.request.ranks > 1 else "VRAM"] = plan.vram
    if plan.request.store:
        budgets["disk"] = plan.disk
    print(
        "{model}, from its {basis}\n{moe_layers} MoE layers of {experts} experts in {format}: ".format(**report)
        + f"{format_bytes(report['expert_bytes'])} as stored. Context: {report['context']} tokens.\n"
    )
    Console().print(_table(budgets, report["guessed"]))
    if plan.fits:
        print(f"\nIt fits. {_arrangement(plan)}")
        if plan.bytes_only_on_disk:
            print(f"{plan.bytes_only_on_disk / plan.disk.needed:.0%} of the experts are read from disk when needed.")
    else:
        lacks = [f"{format_bytes(budget.short)} of {name}" for name, budget in budgets.items() if budget.short]
        choice = " any one of" * (len(report["remedies"]) > 1)
        print(f"\nIt does not fit: it lacks {' and '.join(lacks)}. It would with{choice}:")
        print("".join(f"  - {remedy}\n" for remedy in report["remedies"]), end="")
    if estimate := report["decode_estimate"]:
        rates = [f"{estimate.measured_cpu_gb_per_s:.0f} GB/s measured on this CPU"] * (plan.placement != "gpu")
        if assumed := estimate.assumed_gpu_gb_per_s:
            rates.append(f"{assumed:.0f} GB/s assumed for a GPU")
        if disk := estimate.measured_disk_gb_per_s:
            rates.append(f"{disk:.1f} GB/s measured on that drive, if no expert is hotter than another")
        bound = "about" if disk else "up to"
        print(
            f"Decode speed, an estimate: {bound} {estimate.tokens_per_s:.1f} tokens/s for one request, from "
            f"{' and '.join(rates)}."
        )
    if prefill := report["prefill_estimate"]:
        print(
            f"Prefill speed, an estimate: about {prefill.tokens_per_s:.0f} tokens/s in chunks of "
            f"{report['prefill_chunk']}, if PCIe carries {prefill.assumed_link_gb_per_s:.0f} GB/s and the GPU does "
            f"{prefill.assumed_gpu_top_per_s:.0f} Top/s."
        )
    print("".join(f"{note}\n" for note in report["notes"]))
    print(report["command"] if plan.fits else f"With the memory that it lacks:\n{report['command']}")


def _table(budgets: dict[str, Budget], guessed: Collection[str]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in budgets:
        table.add_column(name, justify="right")
    for name in dict.fromkeys(name for budget in reversed(budgets.values()) for name in budget.needs):
        if any(sizes := [budget.needs.get(name) for budget in budgets.values()]):
            label = f"{name}, a guess" if name in guessed else name
            table.add_row(label, *(format_bytes(size) if size else "" for size in sizes))
    for name in ("needed", "available"):
        table.add_row(name, *(format_bytes(getattr(budget, name)) for budget in budgets.values()), style="bold")
    return table


def _arrangement(plan: Plan) -> str:
    if plan.placement == "gpu":
        return "The GPU holds every expert."
    if plan.placement == "cpu":
        return "The CPU runs every expert." if plan.request.vram else "With no GPU, the CPU runs the whole model."
    copies = "RAM holds them all, so that hot ones can move" if plan.adapts else "RAM has room only for the others"
    if plan.ram.needs[EXPERTS] < plan.disk.needed:
        copies = "RAM keeps the busiest of the others"
    return f"The GPU holds about {sum(plan.gpu_experts) / len(plan.routed):.1f} experts of each layer. {copies}."
