"""What a server would refuse, so that a plan refuses it first."""

import math
from collections.abc import Iterator

from moe_plugin.core.activation import ACTIVATIONS
from moe_plugin.core.quantizing import GROUP, SOURCE_FORMATS
from moe_plugin.engines import ENGINES
from moe_plugin.engines.base import Engine
from moe_plugin.model import skeleton
from moe_plugin.model.architecture import Architecture
from moe_plugin.planning.request import Request
from moe_plugin.util.checks import listed

# What configs call the activations that have kernels, beside their own names. With none, engines take silu.
_ACTIVATIONS = {*ACTIVATIONS, "", "swish", "swiglu", "swigluoai", "gelu_pytorch_tanh"}


def check(request: Request) -> None:
    """Raise ValueError, with a remedy, if a server would refuse this request."""
    _check_experts(request)
    _check_family(request)
    _check_draft(request)
    _check_pipeline(request)
    _check_sizes(request)
    _check_gguf_blocks(request)
    _check_engine(request)


def caveats(request: Request) -> Iterator[str]:
    """Yield notes on what may go wrong or cost memory, but is no reason to refuse. Some shows only at the start."""
    engine = request.engine
    name = request.model.architecture.class_name
    if name and name not in engine.model_classes:
        yield (
            f"{engine.title} {engine.tested_version} has no code of its own for {name}, and will try its Transformers "
            "back end. Whether that serves the model shows only at the start."
        )
    expanded = sum(layer.is_expanded for layer in request.routed)
    if expanded and not request.quantize:
        yield (
            f"The experts of {expanded} layers are not all stored alike, so those layers are served in 16 bits. "
            "--quantize would shrink them."
        )
    if request.store and request.store.is_in_ram:
        yield f"{request.store.folder} is on a tmpfs, so the store takes RAM too. Put --store on a drive."
    if request.stages > 1:
        yield f"{engine.title} does not run every model as a pipeline. If it refuses this one, plan with --tp instead."


def _check_experts(request: Request) -> None:
    model = request.model
    for layer in request.routed:
        if layer.refusal:
            raise ValueError(f"cannot serve the experts of {model.name}: {layer.refusal}")
    if request.recodes and not any(layer.recoding for layer in request.routed):
        raise ValueError(f"--recode is for GGUF's iq1 to iq3 formats, which {model.name} lacks. Leave it out.")
    if request.recodes and request.store:
        raise ValueError("--recode takes more RAM, and --store is for having too little. Drop one of them.")
    activation = model.architecture.config.activation
    if activation.lower() not in _ACTIVATIONS:
        raise ValueError(
            f"cannot serve the experts of {model.name}: their activation, {activation}, has no kernel (there are "
            f"{listed(ACTIVATIONS)}). Serve this model without moe-plugin."
        )


def _check_family(request: Request) -> None:
    def problem_with(engine: Engine) -> str | None:
        model = request.model.architecture
        return _missing_support(engine, model) or engine.refusal_of_experts(model, bool(request.gpus))

    problem = problem_with(request.engine)
    if problem:
        others = (name for name, engine in ENGINES.items() if not problem_with(engine))
        remedy = next((f"Try --engine {name}" for name in others), "Use another export of it")
        raise ValueError(f"cannot serve {request.model.name}: {problem}. {remedy}.")


def _missing_support(engine: Engine, model: Architecture) -> str | None:
    """Return why the engine has no code for the model that the plugin could take over, or None."""
    name = model.class_name
    release = f"{engine.title} {engine.tested_version}"
    if name.startswith(engine.runs_its_own_experts):
        return f"{release} runs the experts of {name} its own way, which moe-plugin cannot take over"
    if not name or name in engine.model_classes or "AutoModel" in model.config.auto_map:
        return None
    model_type = str(model.values.get("model_type")) if engine.finds_transformers_class_by_type else ""
    return None if skeleton.is_in_transformers(name, model_type) else f"neither {release} nor transformers has {name}"


def _check_draft(request: Request) -> None:
    model = request.model
    if not request.drafts:
        return
    has_experts = bool(model.architecture.mtp_model().moe_layers)
    config = model.architecture.config
    if not config.mtp_layers:
        raise ValueError(f"{model.name} has no layers that predict further tokens. Drop --draft.")
    if model.architecture.class_name.startswith(request.engine.lacks_drafts_of):
        raise ValueError(f"{request.engine.title} cannot run the draft layers of {model.name}. Drop --draft.")
    if has_experts and not model.weights.draft:
        raise ValueError(f"the checkpoint of {model.name} lacks the layers that predict further tokens. Drop --draft.")


def _check_pipeline(request: Request) -> None:
    model = request.model.architecture
    stages = request.stages
    if stages == 1:
        return
    if not request.gpus:
        raise ValueError("--pp is for an engine on GPUs. Give --vram, or drop it.")
    if stages > len(model.layers):
        raise ValueError(f"--pp is {stages}, but the model has {len(model.layers)} layers. Lower it.")
    if request.drafts:
        raise ValueError("A pipeline cannot be planned with a draft. Drop --draft, or use --tp.")
    if model.config.num_kv_shared_layers or model.config.kv_source_layer_ids:
        raise ValueError("A pipeline cannot be planned for a model whose layers share their KV cache. Use --tp.")


def _check_sizes(request: Request) -> None:
    """Raise ValueError unless the context, the quantizing and the number of ranks suit the model's sizes."""
    model = request.model
    ranks = request.ranks
    config = model.architecture.config
    routed = model.weights.routed
    if request.context > config.longest_context > 0:
        raise ValueError(f"--context is {request.context}, but the model takes {config.longest_context}. Lower it.")
    if request.quantize and not any(layer.format in SOURCE_FORMATS for layer in routed):
        raise ValueError(f"--quantize takes 16-bit experts, and these are {routed[0].format}. Drop it.")
    unit = max(GROUP if request.quantize else 1, *(layer.unit for layer in routed))
    heads = config.num_attention_heads
    intermediate = math.gcd(*(shape.intermediate for shape in request.shapes))  # what divides this divides each
    if request.quantize and (intermediate % GROUP or model.architecture.expert_width % GROUP):
        raise ValueError(f"--quantize needs experts whose sizes are multiples of {GROUP}. Drop it.")

    def divides(size: int) -> bool:
        kv_heads = config.num_key_value_heads or heads
        if heads % size or intermediate % (size * unit):
            return False
        return kv_heads % size == 0 or size % kv_heads == 0

    if ranks > 1 and not divides(ranks):
        sizes = [str(size) for size in range(1, 17) if size == 1 or divides(size)]
        blocks = f", in blocks of {unit}" if unit > 1 else ""
        raise ValueError(
            f"--tp {ranks} does not divide the model's {heads} attention heads and its experts' {intermediate} rows"
            f"{blocks}. Use {listed(sizes)}."
        )


def _check_gguf_blocks(request: Request) -> None:
    most = min((layer.most_ranks for layer in request.model.weights.routed if layer.most_ranks), default=request.ranks)
    if request.ranks > most:
        raise ValueError(
            f"--tp is {request.ranks}, but the rows of the GGUF file's down projections have {most} blocks, and each "
            f"rank needs one. Use at most {most}."
        )


def _check_engine(request: Request) -> None:
    config = request.model.architecture.config
    quantization = config.quantization_config
    if not request.gpus:
        if request.has_fp8_dense or request.kv_cache:
            raise ValueError("--dense fp8 and --kv-cache are for an engine on a GPU. Give --vram, or drop them.")
        return
    problem = request.engine.refusal_of_fp8_dense(config) if request.has_fp8_dense else None
    problem = problem or request.engine.refusal_on_gpu(config.model_type, quantization, None)
    if problem:
        raise ValueError(problem)
