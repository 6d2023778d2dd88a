"""The bytes of a model's weights: read from its tensors' headers, or calculated from its config."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from moe_plugin.checkpoint import names as tensor_names
from moe_plugin.checkpoint.dialects.base import Dialect
from moe_plugin.checkpoint.dialects.plain import Plain
from moe_plugin.checkpoint.rules.quantization import Quantization, UnsupportedError
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.model import guess, skeleton
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.skeleton import Shapes

EXPERTS, DENSE, TOWERS, TABLES = "experts", "dense weights", "vision tower", "n-gram tables"


@dataclass(frozen=True)
class ExpertBytes:
    """The routed experts of one layer."""

    format: str
    stored: int
    held: int  # once packed
    is_expanded: bool = field(default=False, kw_only=True)  # to 16 bits, since they are stored unalike
    unit: int = 1  # ranks can divide the intermediate size only at multiples of this
    refusal: str | None = None  # why they cannot be served
    recoding: int = 0  # what --moe-recode adds
    most_ranks: int | None = None  # of a GGUF file, whose blocks the ranks may share out unequally


@dataclass(frozen=True)
class WeightSizes:
    routed: list[ExpertBytes]  # for each MoE layer
    dense: dict[str, int]  # of the language model, by tensor
    towers: int = 0
    tables: int = 0
    dense_formats: frozenset[str] = frozenset()  # other than 16 bits
    guessed: tuple[str, ...] = ()  # of the four names above
    moe_layers: tuple[int, ...] = ()  # where the tensors show experts
    draft: tuple[ExpertBytes, ...] = ()  # the routed experts of the layers that predict further tokens

    @classmethod
    def calculate(cls, model: Architecture) -> Self:
        """From the model that transformers builds. It is a guess if that fails, or is not the config's model."""
        shapes, config = skeleton.shapes_of(model), model.config
        if not _has_the_configs_experts(model, shapes):
            sizes = cls.guess(model)
            # Some classes lack latent experts. Otherwise, it may be the config that was misread.
            doubted = (EXPERTS,) * bool(shapes and not config.latent_width)
            return dataclasses.replace(sizes, guessed=doubted + sizes.guessed)
        sizes = cls._of_shapes(model, shapes)
        if config.vision and not sizes.towers:
            return dataclasses.replace(sizes, towers=guess.tower_bytes(config), guessed=(*sizes.guessed, TOWERS))
        return sizes

    @classmethod
    def guess(cls, model: Architecture) -> Self:
        towers, tables = guess.tower_bytes(model.config), guess.table_bytes(model.config)
        guessed = (DENSE, *[TOWERS] * bool(towers), *[TABLES] * bool(tables))
        sizes = cls._of_shapes(model, guess.language_model(model))
        return dataclasses.replace(sizes, towers=towers, tables=tables, guessed=guessed)

    @classmethod
    def _of_shapes(cls, model: Architecture, shapes: Shapes) -> Self:
        config, quantization, parts = model.config, model.config.quantization, _Parts.of(model, shapes)
        # Rules for every linear module pass over the output layer, which is quantized only where it is named.
        rules = config.quantization_config
        names_head = rules.get("lm_head") is True or "lm_head" in str(rules.get("quantized_layers"))
        linear = [*filter(tensor_names.may_be_quantized, parts.dense), *["lm_head.weight"] * names_head]
        dialects = {name: _dense_dialect(quantization, name) for name in linear if len(shapes.get(name, ())) == 2}
        dense = {name: 2 * math.prod(shapes[name]) for name in parts.dense}
        packed = {} if quantization.expands_dense_weights else dialects
        dense |= {name: each.source_bytes(*shapes[name]) for name, each in packed.items() if each and name in dense}
        return cls(
            [_expert_bytes(model, module, quantization) for module in parts.modules.values()],
            dense,
            2 * sum(math.prod(shapes[name]) for name in parts.towers),
            guess.qwen_table_bytes(config, sum(math.prod(shapes[name]) for name in parts.tables)),
            _formats(dialects.values()),
            (DENSE,) * (None in dialects.values()),
            tuple(parts.modules),
            _draft_bytes(model, [*parts.modules.values()], quantization),
        )

    @classmethod
    def of_headers(cls, model: Architecture, tensors: Mapping[str, int]) -> Self | None:
        """None unless they are those of a whole model. One that goes with a GGUF file may lack the experts."""
        config, quantization, parts = model.config, model.config.quantization, _Parts.of(model, tensors)
        layers = set(map(tensor_names.layer, parts.dense)) | parts.modules.keys()
        if not (any(map(tensor_names.is_embedding, parts.dense)) and layers >= set(range(len(model.layers)))):
            return None
        halved = 1 + (config.dtype == "float32")  # by the engine, as it loads them
        dense = {name: tensors[name] // halved for name in parts.dense}
        sizes = cls(
            [],
            _expanded(quantization, dense) if quantization.expands_dense_weights else dense,
            sum(tensors[name] for name in parts.towers) // halved,
            sum(tensors[name] for name in parts.tables) // halved,
            _formats(_dense_dialect(quantization, name) for name in filter(tensor_names.may_be_quantized, parts.dense)),
        )
        if not (routed := _stored_experts(model, parts.routed, tensors)):
            own = cls.calculate(model)
            return dataclasses.replace(sizes, routed=own.routed, moe_layers=own.moe_layers, draft=own.draft)
        return dataclasses.replace(
            sizes,
            routed=[routed[module] for module in parts.modules.values() if module in routed],
            moe_layers=tuple(index for index, module in parts.modules.items() if module in routed),
            draft=tuple(_stored_experts(model, parts.draft, tensors).values()),
        )

    def with_dense_in_fp8(self) -> Self:
        """Engines leave embeddings, the output layer and routers as they are."""
        if self.dense_formats:
            raise ValueError(f"--dense takes 16-bit dense weights, and these have {min(self.dense_formats)}. Drop it.")
        dense = {name: size // (1 + tensor_names.may_be_quantized(name)) for name, size in self.dense.items()}
        return dataclasses.replace(self, dense=dense)

    def dense_on_a_rank(self, ranks: int, layers: range | None = None) -> int:
        """Each stage of a pipeline is taken to hold the embeddings and the output layer too, as many models' do."""
        own = Counter[bool]()
        for (layer, is_on_every_rank), size in self._dense_by_layer.items():
            if layers is None or layer is None or layer in layers:
                own[is_on_every_rank] += size
        return own[True] + own[False] // ranks

    def read_for_a_token(self, model: Architecture, ranks: int) -> int:
        """The bytes of dense weights that a rank reads to decode a token."""
        looked_up = sum(size for name, size in self.dense.items() if tensor_names.is_embedding(name))
        return self.dense_on_a_rank(ranks) - (0 if model.config.tie_word_embeddings else looked_up // ranks)

    @functools.cached_property
    def _dense_by_layer(self) -> Counter[tuple[int | None, bool]]:
        sizes = Counter[tuple[int | None, bool]]()
        for name, size in self.dense.items():
            sizes[tensor_names.layer(name), tensor_names.is_on_every_rank(name)] += size
        return sizes


@dataclass(frozen=True)
class _Parts:
    """The names of the tensors that a server may load, by where they go."""

    routed: list[str]
    dense: list[str]
    towers: list[str]
    tables: list[str]
    draft: list[str]

    @classmethod
    def of(cls, model: Architecture, names: Iterable[str]) -> Self:
        parts, is_tied = cls([], [], [], [], []), model.config.tie_word_embeddings
        for name in names:
            if tensor_names.is_unread(name) or (is_tied and tensor_names.is_head(name)):
                continue
            if tensor_names.is_encoder(name):
                parts.towers.append(name)
            elif tensor_names.is_mtp(name, len(model.layers)):
                parts.draft.append(name)
            elif tensor_names.is_ngram_table(name):
                parts.tables.append(name)
            else:
                (parts.routed if tensor_names.experts_module(name) else parts.dense).append(name)
        return parts

    @functools.cached_property
    def modules(self) -> dict[int, str]:
        """The module of each layer's experts."""
        modules = filter(None, set(map(tensor_names.experts_module, self.routed)))
        return dict(sorted((index, each) for each in modules if (index := tensor_names.layer(each)) is not None))


def _has_the_configs_experts(model: Architecture, shapes: Shapes) -> bool:
    """A class passes over the keys that it does not know, and so may build another model than the config means."""
    parts = _Parts.of(model, shapes)
    expected = sum(model.experts_of(index).weights for index in parts.modules)
    built = sum(math.prod(shapes[name]) for name in parts.routed if "bias" not in name)
    return bool(parts.modules) and built == expected


def _dense_dialect(quantization: Quantization, tensor: str) -> Dialect | None:
    """None for one that only the engine knows, which it is for the engine to load."""
    try:
        return quantization.of(tensor.rpartition(".")[0])
    except UnsupportedError:
        return None


def _expanded(quantization: Quantization, dense: dict[str, int]) -> dict[str, int]:
    """Gives each quantized matrix its size in 16 bits, in place of its codes and scales."""
    expanded = dict(dense)
    for module in {name.rpartition(".")[0] for name in dense if "scale" in name}:
        stored = dialect.tensors if (dialect := _dense_dialect(quantization, f"{module}.weight")) else {}
        if len(stored) > 1 and f"{module}.{next(iter(stored))}" in dense:
            names = [f"{module}.{suffix}" for suffix in stored]
            codes, size = next(iter(stored.values())), dense[names[0]]
            for name in names:
                expanded.pop(name, None)
            expanded[f"{module}.weight"] = 2 * size // codes.dtype.itemsize * codes.rows * codes.columns
    return expanded


def _formats(dialects: Iterable[Dialect | None]) -> frozenset[str]:
    return frozenset(each.format if each else "another format" for each in dialects if not isinstance(each, Plain))


def _expert_bytes(model: Architecture, module: str, quantization: Quantization) -> ExpertBytes:
    config = model.config
    is_draft = tensor_names.is_mtp(f"{module}.", len(model.layers))
    experts = model.experts_of(len(model.layers) if is_draft else tensor_names.layer(module) or 0)
    shapes = experts.matrices
    try:
        dialects = quantization.of_experts(module, experts.count, list(shapes))
    except UnsupportedError as error:
        size = 2 * experts.count * experts.weights
        remedy = "Use another checkpoint of the model, or --gguf beside the one that the file was made from."
        return ExpertBytes("unknown", size, size, refusal=f"{error}. {remedy}")
    biases = sum(rows for rows, _ in shapes.values()) * model.experts_have_biases
    stored = sum(dialects[name].source_bytes(*shape) for name, shape in shapes.items()) + 2 * biases
    held = sum(dialects[name].packed_bytes(*shape) for name, shape in shapes.items()) + 4 * biases
    stored *= 1 + (config.dtype == "float32" and dialects["up"].format in SOURCE_FORMATS)
    refusal = next(filter(None, (dialects[name].refusal(columns) for name, (_, columns) in shapes.items())), None)
    unit = max(dialect.unit for dialect in dialects.values())
    is_expanded = quantization.expands_experts(module, experts.count, list(shapes))
    return ExpertBytes(
        dialects["up"].format, experts.count * stored, experts.count * held, unit, refusal, is_expanded=is_expanded
    )


def _draft_bytes(model: Architecture, modules: list[str], quantization: Quantization) -> tuple[ExpertBytes, ...]:
    """Checkpoints name such a layer in one of two ways, and often leave it out of their quantization."""
    if not (modules and model.config.predicting_layers):
        return ()
    _, block = tensor_names.split_at_layer(modules[-1])
    names = (f"model.layers.{len(model.layers)}.{block}", f"mtp.layers.0.{block}")
    layer = max((_expert_bytes(model, name, quantization) for name in names), key=lambda each: each.held)
    return (layer,) * len(model.predicting_layers().moe_layers)


def _stored_experts(model: Architecture, names: list[str], tensors: Mapping[str, int]) -> dict[str, ExpertBytes]:
    stored = Counter[str]()
    quantization = model.config.quantization.given(names)
    for name in names:
        if (module := tensor_names.experts_module(name)) and tensors[name]:
            stored[module] += tensors[name]
    return {module: _resized(_expert_bytes(model, module, quantization), size) for module, size in stored.items()}


def _resized(layer: ExpertBytes, stored: int) -> ExpertBytes:
    held = layer.held if layer.is_expanded else layer.held * stored // layer.stored
    return dataclasses.replace(layer, stored=stored, held=held)
