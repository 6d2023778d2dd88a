"""The work of `moe-plugin plan`: from what was typed to a plan, and from that to its report."""

import os
import re
import shlex
import shutil
from collections import Counter
from importlib import metadata
from typing import Any

from moe_plugin.backends import registry
from moe_plugin.checkpoint.gguf.file import GgufError
from moe_plugin.checkpoint.gguf.source import names_gguf
from moe_plugin.checkpoint.location import Location
from moe_plugin.cli.output import print_json
from moe_plugin.cli.plan_text import print_plan
from moe_plugin.core.formats import FORMATS
from moe_plugin.engines import ENGINES, parsers
from moe_plugin.engines.workload import CONTEXT_BYTES
from moe_plugin.host.memory import available_bytes
from moe_plugin.model.gguf_model import read_gguf_model, with_gguf
from moe_plugin.model.model import Model, read_chat_template, read_model
from moe_plugin.planning import refusals, speed
from moe_plugin.planning.advice import advice
from moe_plugin.planning.choice import make_plan, plan_for_any_parallelism
from moe_plugin.planning.plan import Plan
from moe_plugin.planning.remedies import remedies
from moe_plugin.planning.request import PACKED_DENSE, Request, Store
from moe_plugin.storage.store import drive, entry, upkeep
from moe_plugin.tools.bench.cpu import decode_gb_per_s
from moe_plugin.tools.bench.workload import grouped
from moe_plugin.util.amounts import parse_size
from moe_plugin.util.budget import Budget
from moe_plugin.util.checks import check_choice
from moe_plugin.util.errors import PluginError
from moe_plugin.util.paths import absolute_path

_USUAL_CONTEXT = 32768


def read_and_plan(
    model: str,
    vram: str | None,
    ram: str | None,
    context: str | None,
    requests: int | None,
    text_only: bool,
    tp: int,
    pp: int,
    engine: str | None,
    quantize: str | None,
    gguf: str | None,
    dense: str | None,
    kv_cache: str | None,
    store: str | None,
    draft: bool,
    recode: bool,
) -> Plan:
    """Check the command's options, read the model's config and headers, and return a plan for it."""
    engine = engine.lower() if engine else _installed_engine()
    check_choice("--engine", engine, ENGINES)
    if quantize:
        check_choice("--quantize", quantize, ("int8", "int4"))
    if dense:
        check_choice("--dense", dense, (*PACKED_DENSE, "fp8"))
    if kv_cache:
        check_choice("--kv-cache", kv_cache, ("fp8",))
    ram_bytes = available_bytes() if ram is None else parse_size("--ram", ram)
    gpus = _gpus(vram, tp * pp)
    tokens = None if context is None else _tokens(context)
    found = read_any_model(model, gguf, keeps_own_dense=dense == "fp8")
    usual_context = min(found.architecture.config.longest_context or _USUAL_CONTEXT, _USUAL_CONTEXT)
    on_disk = _store(store, found, names_ram=ram is not None) if store else None
    request = Request(
        found,
        ENGINES[engine],
        ram=ram_bytes,
        gpus=gpus,
        context=tokens or usual_context,
        ranks=tp,
        quantize=quantize,
        dense=dense,
        kv_cache=kv_cache,
        store=on_disk,
        drafts=draft,
        requests=requests,
        stages=pp,
        recodes=recode,
        takes_images=not text_only,
        parsers=parsers.choose(engine, found.architecture, found.name, read_chat_template(found.name)),
        shared_memory=_free_shared_memory() if ram is None else None,
    )
    return plan_for_any_parallelism(request) if len(request.gpus) > request.workers else make_plan(request)


def show(plan: Plan, as_json: bool) -> None:
    report = _report(plan)
    if as_json:
        print_json(report)
    else:
        print_plan(plan, report)


def _installed_engine() -> str:
    """Return the first engine that is installed, or else the first that is known."""
    names = list(ENGINES)
    return next((name for name in names if any(metadata.distributions(name=name))), names[0])


def _tokens(text: str) -> int:
    """Return the number of tokens that `--context` gives."""
    match = re.fullmatch(r"([1-9][0-9]{0,8})\s*([km]?)", re.sub(r"[,_](?=[0-9]{3})", "", text.strip().lower()))
    if not match:
        raise ValueError(f"--context {text!r}: expected a number of tokens, such as 8192 or 128k")
    return int(match[1]) * 1024 ** ("", "k", "m").index(match[2])


def _gpus(text: str | None, workers: int) -> tuple[int, ...]:
    """Return the VRAM of each GPU, from `--vram` or else from this machine.

    One size stands for every worker's GPU. A list gives the GPUs, which the plan divides if --tp and --pp do not.
    """
    if text is None:
        if workers > 1:  # as the printed command numbers them
            os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        first = _free_vram(0)
        return (first, *(_free_vram(index) or first for index in range(1, workers))) if first else ()
    sizes = tuple(parse_size("--vram", size) for size in text.split(","))
    if len(sizes) == 1:
        return sizes * workers if sizes[0] else ()
    if not all(sizes):
        raise ValueError(f"--vram {text!r} lists a GPU with no memory. Leave it out.")
    if workers not in (1, len(sizes)):
        raise ValueError(
            f"--vram lists {len(sizes)} GPUs, but --tp and --pp multiply to {workers}. Give a size for each, or one "
            "for all."
        )
    return sizes


def _free_vram(index: int) -> int:
    """Return a GPU's free memory, with this process's CUDA context added back, or zero if there is no such GPU."""
    try:
        return registry.engine_gpu_class().open(index).free_bytes() + CONTEXT_BYTES
    except PluginError:
        return 0


def _free_shared_memory() -> int:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0


def read_any_model(model: str, gguf: str | None, keeps_own_dense: bool = False) -> Model:
    """Read a checkpoint, a GGUF file, or a checkpoint with the weights of a GGUF file."""
    try:
        if gguf:
            return with_gguf(read_model(model), gguf, keeps_own_dense)
        if names_gguf(model):
            return read_gguf_model(model, keeps_own_dense)
        return read_model(model)
    except GgufError as error:
        raise ValueError(str(error).removeprefix(GgufError.PREFIX)) from None
    except (OSError, RuntimeError) as error:  # of a path that is too long or forbidden, or of an unknown home
        raise ValueError(f"cannot read the model ({error}). Check the path and its permissions.") from None


def _store(text: str, model: Model, names_ram: bool) -> Store:
    """Return what a plan needs to know of the folder that `--store` names."""
    try:
        folder = absolute_path(text)
        if folder.is_file():
            raise ValueError(f"--store {text} is a file. Give a folder.")
        origin = str(model.gguf or Location(model.name).folder())
        listings = map(upkeep.describe, upkeep.entries(folder) if folder.is_dir() else [])
        bytes_in_store = max((listing.bytes for listing in listings if listing.checkpoint == origin), default=0)
        ram_in_use = 0 if names_ram else bytes_in_store
        return Store(folder, entry.free_bytes(folder) + bytes_in_store, names_ram, drive.is_in_ram(folder), ram_in_use)
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot read --store {text} ({error}). Check the path and its permissions.") from None


def _report(plan: Plan) -> dict[str, Any]:
    """Return what `--json` prints of a plan. This measures the CPU, and any store's drive, to estimate speed."""
    request = plan.request
    model = request.model
    config = model.architecture.config
    notes = [*model.notes, *refusals.caveats(request)]
    guessed = model.weights.guessed
    if guessed:
        notes.append(
            f"A guess: {' and '.join(guessed)}, which no header gives, and which cannot be worked out from the config "
            "with transformers. Plan from the model's Hugging Face name, or from a folder that has its weights."
        )
    if config.auto_map:
        notes.append("The model comes with code of its own, which --trust-remote-code runs.")
    estimate = None
    prefill = None
    try:
        if config.top_k:
            ((commonest, _),) = Counter(layer.format for layer in plan.routed).most_common(1)
            disk = drive.gb_per_s(request.store.folder) if request.store and plan.bytes_only_on_disk else None
            prefill = speed.estimate_prefill(plan, disk)
            encoding = grouped(FORMATS[commonest], is_recoded=request.recodes)
            estimate = speed.estimate(plan, decode_gb_per_s(encoding), disk)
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
        "expert_bytes": sum(layer.source_bytes for layer in model.weights.routed),
        "format": "+".join(dict.fromkeys(layer.format for layer in model.weights.routed)),
        "moe_layers": len(model.weights.routed),
        "experts": config.experts,
        "top_k": config.top_k,
        "context": request.context,
        "tp": request.ranks,
        "pp": request.stages,
        "placement": plan.placement,
        "adapt": plan.adapts,
        "gpu_experts": min(plan.gpu_experts),
        "prefill_chunk": plan.work.batch_tokens,
        "requests": plan.work.requests,
        "draft_tokens": plan.work.draft_tokens,
        "ram": _sums(plan.ram),
        "vram": _sums(plan.vram),
        "gpus": [
            {"layers": len(card.layers), "gpu_experts": min(card.gpu_experts, default=0), "vram": _sums(card.vram)}
            for card in plan.cards
        ],
        "disk": _sums(plan.disk),
        "remedies": remedies(plan),
        "decode_estimate": estimate,
        "prefill_estimate": prefill,
        "command": shlex.join(plan.command),
        "notes": [*notes, *advice(plan)],
    }


def _sums(budget: Budget) -> dict[str, Any]:
    parts = {name: size for name, size in budget.needs.items() if size}
    return {"available": budget.available, "needed": budget.needed, "short": budget.short, "parts": parts}
