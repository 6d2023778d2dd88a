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
from moe_plugin.core.quantizing import GROUP, SOURCE_FORMATS
from moe_plugin.model import guess, skeleton
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.skeleton import Shapes

# The parts of a model, as a plan names them.
EXPERTS = "experts"
DENSE = "dense weights"
ENCODERS = "vision tower"
TABLES = "n-gram tables"
EMBEDDING = "embedding"  # where it is apart from the dense weights


def quantized_bytes(size: int, format: str) -> int:
    """Return what so many bytes of 16-bit weights take in a format such as `int4`, with a scale for each group."""
    bits = int(format.removeprefix("int")) + 16 / GROUP
    return int(size * bits / 16)


def format_for_draft(bits: float) -> str | None:
    """Return the format that a draft's 16-bit experts are rounded to, beside experts of so many bits a weight.

    The model checks each of a draft's tokens, so this changes no output.
    """
    return "int4" if bits < 8 else None


@dataclass(frozen=True)
class ExpertBytes:
    """The size and format of one layer's routed experts."""

    format: str
    source_bytes: int  # in the checkpoint or GGUF file
    packed_bytes: int
    is_expanded: bool = field(default=False, kw_only=True)  # to 16 bits, since they differ in dialect
    unit: int = 1  # ranks can divide the intermediate size only at multiples of this
    refusal: str | None = None  # why they cannot be served
    recoding: int = 0  # what --moe-recode adds
    most_ranks: int | None = None  # of a GGUF file, whose blocks the ranks may share out unequally


@dataclass(frozen=True)
class WeightSizes:
    """The bytes of each part of a model."""

    routed: list[ExpertBytes]  # for each MoE layer
    dense: dict[str, int]  # of the language model, by tensor
    encoders: int = 0  # of images and audio
    tables: int = 0  # of n-grams
    dense_formats: frozenset[str] = frozenset()  # other than 16 bits
    quantized: frozenset[str] = frozenset()  # the dense tensors that an engine holds in those formats
    has_packed_dense: bool = False  # the plugin holds the dense layers, and not the engine
    guessed: tuple[str, ...] = ()  # the parts whose sizes are guesses
    moe_layers: tuple[int, ...] = ()  # where the tensors show experts
    draft: tuple[ExpertBytes, ...] = ()  # the routed experts of the MTP layers

    @classmethod
    def calculate(cls, model: Architecture) -> Self:
        """Return the sizes of the model that transformers builds from the config.

        They are guessed if it builds none, or another model than the config means.
        """
        shapes = skeleton.shapes_of(model)
        config = model.config
        if not _has_the_configs_experts(model, shapes):
            sizes = cls.guess(model)
            # Some classes lack latent experts. Otherwise, it may be the config that was misread.
            if shapes and not config.latent_width:
                return dataclasses.replace(sizes, guessed=(EXPERTS, *sizes.guessed))
            return sizes
        sizes = cls._of_shapes(model, shapes)
        if config.vision and not sizes.encoders:
            return dataclasses.replace(sizes, encoders=guess.encoder_bytes(config), guessed=(*sizes.guessed, ENCODERS))
        return sizes

    @classmethod
    def guess(cls, model: Architecture) -> Self:
        """Return sizes that are guessed from the config alone."""
        encoders = guess.encoder_bytes(model.config)
        tables = guess.table_bytes(model.config)
        guessed = [DENSE]
        if encoders:
            guessed.append(ENCODERS)
        if tables:
            guessed.append(TABLES)
        sizes = cls._of_shapes(model, guess.language_model(model))
        return dataclasses.replace(sizes, encoders=encoders, tables=tables, guessed=tuple(guessed))

    @classmethod
    def _of_shapes(cls, model: Architecture, shapes: Shapes) -> Self:
        """Return the sizes that tensors of these shapes have once the config's quantization is applied."""
        config = model.config
        quantization = config.quantization
        parts = _Parts.of(model, shapes)
        linear = _linear_layers(model, parts.dense)
        dialects = {name: _dense_dialect(quantization, name) for name in linear if len(shapes.get(name, ())) == 2}
        dense = {name: 2 * math.prod(shapes[name]) for name in parts.dense}
        if not quantization.expands_dense_weights:
            for name, dialect in dialects.items():
                if dialect and name in dense:
                    dense[name] = dialect.source_bytes(*shapes[name])
        return cls(
            routed=[_expert_bytes(model, module, quantization) for module in parts.modules.values()],
            dense=dense,
            encoders=2 * sum(math.prod(shapes[name]) for name in parts.encoders),
            tables=guess.qwen_table_bytes(config, sum(math.prod(shapes[name]) for name in parts.tables)),
            dense_formats=_formats(dialects.values()),
            quantized=_held_quantized(quantization, dialects),
            guessed=(DENSE,) if None in dialects.values() else (),
            moe_layers=tuple(parts.modules),
            draft=_draft_bytes(model, [*parts.modules.values()], quantization),
        )

    @classmethod
    def of_headers(cls, model: Architecture, tensors: Mapping[str, int]) -> Self | None:
        """Return the sizes of a model whose tensors have these bytes, or None unless they are those of a whole model.

        One that goes with a GGUF file may lack the experts.
        """
        config = model.config
        quantization = config.quantization
        parts = _Parts.of(model, tensors)
        layers = set(map(tensor_names.layer, parts.dense)) | parts.modules.keys()
        if not (any(map(tensor_names.is_embedding, parts.dense)) and layers >= set(range(len(model.layers)))):
            return None
        divisor = 2 if config.dtype == "float32" else 1  # the engine loads fp32 in 16 bits
        dense = {name: tensors[name] // divisor for name in parts.dense}
        dialects = {name: _dense_dialect(quantization, name) for name in _linear_layers(model, parts.dense)}
        sizes = cls(
            routed=[],
            dense=_expanded(quantization, dense) if quantization.expands_dense_weights else dense,
            encoders=sum(tensors[name] for name in parts.encoders) // divisor,
            tables=sum(tensors[name] for name in parts.tables) // divisor,
            dense_formats=_formats(dialects.values()),
            quantized=_held_quantized(quantization, dialects),
        )
        routed = _stored_experts(model, parts.routed, tensors)
        if not routed:
            calculated = cls.calculate(model)
            return dataclasses.replace(
                sizes, routed=calculated.routed, moe_layers=calculated.moe_layers, draft=calculated.draft
            )
        return dataclasses.replace(
            sizes,
            routed=[routed[module] for module in parts.modules.values() if module in routed],
            moe_layers=tuple(index for index, module in parts.modules.items() if module in routed),
            draft=tuple(_stored_experts(model, parts.draft, tensors).values()),
        )

    def with_dense_in_fp8(self) -> Self:
        """Return the sizes once an engine has made the dense weights fp8. It skips embeddings, output and routers."""
        if self.dense_formats:
            raise ValueError(f"--dense takes 16-bit dense weights, and these have {min(self.dense_formats)}. Drop it.")
        dense = {name: size // 2 if tensor_names.may_be_quantized(name) else size for name, size in self.dense.items()}
        return dataclasses.replace(self, dense=dense)

    def with_dense_packed(self, format: str) -> Self:
        """Return the sizes with --moe-dense, which rounds the projections and the head that are in 16 bits."""
        rounded = {name: size for name, size in self.dense.items() if _may_be_packed(name)}
        if not any(map(tensor_names.is_head, self.dense)):  # a tied head becomes a copy of the embedding
            rounded["lm_head.weight"] = self.embedding_bytes
        packed = {name: quantized_bytes(size, format) for name, size in rounded.items() if name not in self.quantized}
        if not packed:
            raise ValueError("--dense takes 16-bit dense weights, and this model's are already quantized. Drop it.")
        return dataclasses.replace(self, dense=self.dense | packed, has_packed_dense=True)

    def without_embedding(self) -> Self:
        dense = {name: size for name, size in self.dense.items() if not tensor_names.is_embedding(name)}
        return dataclasses.replace(self, dense=dense)

    @functools.cached_property
    def embedding_bytes(self) -> int:
        return sum(size for name, size in self.dense.items() if tensor_names.is_embedding(name))

    @functools.cached_property
    def head_bytes(self) -> int:
        """The bytes of an output layer that has a weight of its own."""
        return sum(size for name, size in self.dense.items() if tensor_names.is_head(name))

    def dense_on_a_rank(self, ranks: int, layers: range | None = None) -> int:
        """Return the bytes of dense weights on one tensor-parallel rank, of all layers or of a pipeline stage's.

        Each stage is taken to hold the embeddings and the output layer too, as many models' do.
        """
        replicated = 0
        divided = 0
        for (layer, is_on_every_rank), size in self._dense_by_layer.items():
            if layers is None or layer is None or layer in layers:
                if is_on_every_rank:
                    replicated += size
                else:
                    divided += size
        return replicated + divided // ranks

    def read_for_a_token(self, ranks: int) -> int:
        """Return the bytes of dense weights that a rank reads to decode a token."""
        only_looked_up = self.embedding_bytes if self.head_bytes else 0
        return self.dense_on_a_rank(ranks) - only_looked_up // ranks

    @functools.cached_property
    def _dense_by_layer(self) -> Counter[tuple[int | None, bool]]:
        """The bytes of dense weights, by layer and by whether every rank has the whole of them."""
        sizes = Counter[tuple[int | None, bool]]()
        for name, size in self.dense.items():
            sizes[_place_of(name)] += size
        return sizes


@dataclass(frozen=True)
class _Parts:
    """The names of the tensors that a server may load, by where they go."""

    routed: list[str]
    dense: list[str]
    encoders: list[str]
    tables: list[str]
    draft: list[str]

    @classmethod
    def of(cls, model: Architecture, names: Iterable[str]) -> Self:
        """Sort the names of a checkpoint's tensors by the part of the model that each belongs to."""
        parts = cls([], [], [], [], [])
        is_tied = model.config.tie_word_embeddings
        for name in names:
            if tensor_names.is_unread(name) or (is_tied and tensor_names.is_head(name)):
                continue
            if tensor_names.is_encoder(name):
                parts.encoders.append(name)
            elif tensor_names.is_mtp(name, len(model.layers)):
                parts.draft.append(name)
            elif tensor_names.is_ngram_table(name):
                parts.tables.append(name)
            elif tensor_names.experts_module(name):
                parts.routed.append(name)
            else:
                parts.dense.append(name)
        return parts

    @functools.cached_property
    def modules(self) -> dict[int, str]:
        """The module of each layer's experts."""
        modules = filter(None, set(map(tensor_names.experts_module, self.routed)))
        numbered = [(tensor_names.layer(module), module) for module in modules]
        return dict(sorted((index, module) for index, module in numbered if index is not None))


def _has_the_configs_experts(model: Architecture, shapes: Shapes) -> bool:
    """Return whether these shapes have experts of the size that the config states.

    A class passes over the keys that it does not know, and so may build another model than the config means.
    """
    parts = _Parts.of(model, shapes)
    expected = sum(model.experts_of(index).weights for index in parts.modules)
    built = sum(math.prod(shapes[name]) for name in parts.routed if "bias" not in name)
    return bool(parts.modules) and built == expected


def _linear_layers(model: Architecture, dense: Iterable[str]) -> list[str]:
    """Return the dense tensors that a checkpoint may have quantized.

    Rules for every linear module pass over the output layer, which is quantized only where it is named.
    """
    rules = model.config.quantization_config
    names_the_head = rules.get("lm_head") is True or "lm_head" in str(rules.get("quantized_layers"))
    return [
        name for name in dense if tensor_names.may_be_quantized(name) or (names_the_head and tensor_names.is_head(name))
    ]


@functools.cache
def _place_of(name: str) -> tuple[int | None, bool]:
    """Return a tensor's layer, and whether every rank has the whole of it."""
    return tensor_names.layer(name), tensor_names.is_on_every_rank(name)


@functools.cache
def _may_be_packed(name: str) -> bool:
    """Return whether --moe-dense rounds a tensor, if it is in 16 bits."""
    if tensor_names.is_head(name):
        return name.endswith(".weight")
    return tensor_names.may_be_quantized(name) and not tensor_names.is_read_by_attention(name)


def _held_quantized(quantization: Quantization, dialects: Mapping[str, Dialect | None]) -> frozenset[str]:
    """Return those of these dense tensors that an engine holds quantized, as the checkpoint has them."""
    if quantization.expands_dense_weights:
        return frozenset()
    return frozenset(name for name, dialect in dialects.items() if not isinstance(dialect, Plain))


def _dense_dialect(quantization: Quantization, tensor: str) -> Dialect | None:
    """Return a dense tensor's dialect, or None if it is stored in a way that only the engine knows."""
    try:
        return quantization.of(tensor.rpartition(".")[0])
    except UnsupportedError:
        return None


def _expanded(quantization: Quantization, dense: dict[str, int]) -> dict[str, int]:
    """Return the sizes with each quantized matrix in 16 bits, in place of its codes and scales."""
    expanded = dict(dense)
    for module in {name.rpartition(".")[0] for name in dense if "scale" in name}:
        dialect = _dense_dialect(quantization, f"{module}.weight")
        stored = dialect.tensors if dialect else {}
        names = [f"{module}.{suffix}" for suffix in stored]
        if len(names) > 1 and names[0] in dense:
            codes = next(iter(stored.values()))
            for name in names:
                expanded.pop(name, None)
            expanded[f"{module}.weight"] = 2 * dense[names[0]] // codes.dtype.itemsize * codes.rows * codes.columns
    return expanded


def _formats(dialects: Iterable[Dialect | None]) -> frozenset[str]:
    """Return the formats of those dialects that are quantized."""
    quantized = (dialect for dialect in dialects if not isinstance(dialect, Plain))
    return frozenset(dialect.format if dialect else "another format" for dialect in quantized)


def _expert_bytes(model: Architecture, module: str, quantization: Quantization) -> ExpertBytes:
    """Return the size of a module's routed experts, as the config describes them."""
    config = model.config
    is_draft = tensor_names.is_mtp(f"{module}.", len(model.layers))
    index = len(model.layers) if is_draft else tensor_names.layer(module)
    experts = model.experts_of(index or 0)
    shapes = experts.matrices
    try:
        dialects = quantization.of_experts(module, experts.count, list(shapes))
    except UnsupportedError as error:
        size = 2 * experts.count * experts.weights
        remedy = "Use another checkpoint of the model, or --gguf beside the one that the file was made from."
        return ExpertBytes("unknown", size, size, refusal=f"{error}. {remedy}")
    biases = sum(rows for rows, _ in shapes.values()) if model.experts_have_biases else 0
    stored = sum(dialects[name].source_bytes(*shape) for name, shape in shapes.items()) + 2 * biases
    held = sum(dialects[name].packed_bytes(*shape) for name, shape in shapes.items()) + 4 * biases
    if config.dtype == "float32" and dialects["up"].format in SOURCE_FORMATS:
        stored *= 2
    refusal = next(filter(None, (dialects[name].refusal(columns) for name, (_, columns) in shapes.items())), None)
    unit = max(dialect.unit for dialect in dialects.values())
    is_expanded = quantization.expands_experts(module, experts.count, list(shapes))
    return ExpertBytes(
        dialects["up"].format, experts.count * stored, experts.count * held, unit, refusal, is_expanded=is_expanded
    )


def _draft_bytes(model: Architecture, modules: list[str], quantization: Quantization) -> tuple[ExpertBytes, ...]:
    """Return the size of each MTP layer's routed experts.

    Checkpoints name such a layer in one of two ways, and often leave it out of their quantization, so the larger size
    counts.
    """
    if not (modules and model.config.mtp_layers):
        return ()
    _, block = tensor_names.split_at_layer(modules[-1])
    names = (f"model.layers.{len(model.layers)}.{block}", f"mtp.layers.0.{block}")
    layer = max((_expert_bytes(model, name, quantization) for name in names), key=lambda experts: experts.packed_bytes)
    return (layer,) * len(model.mtp_model().moe_layers)


def _stored_experts(model: Architecture, names: list[str], tensors: Mapping[str, int]) -> dict[str, ExpertBytes]:
    """Return the size of each module of experts among these names, from its tensors' bytes."""
    stored = Counter[str]()
    quantization = model.config.quantization.given(names)
    for name in names:
        module = tensor_names.experts_module(name)
        if module and tensors[name]:
            stored[module] += tensors[name]
    return {module: _resized(_expert_bytes(model, module, quantization), size) for module, size in stored.items()}


def _resized(layer: ExpertBytes, stored: int) -> ExpertBytes:
    """Return a layer's sizes, scaled to the bytes that its tensors really have."""
    held = layer.packed_bytes if layer.is_expanded else layer.packed_bytes * stored // layer.source_bytes
    return dataclasses.replace(layer, source_bytes=stored, packed_bytes=held)
