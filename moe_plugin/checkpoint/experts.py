"""A layer's experts in a checkpoint. Engines hold gate and up in `w13_<suffix>`, and down in `w2_<suffix>`.

Where gate and up are in different dialects, they are declared apart, as `w1_<suffix>` and `w3_<suffix>`.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

from moe_plugin.checkpoint.dialects.base import Tensors
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.weight import Weight
from moe_plugin.util.checks import listed
from moe_plugin.util.errors import PluginError

# The stem of each projection, with which the names of its tensors begin.
_FUSED = {"gate": "w13", "up": "w13", "down": "w2"}
_APART = {"gate": "w1", "up": "w3", "down": "w2"}


class CheckpointExperts:
    """The tensors of one rank's experts, as their dialects describe them.

    `declared` has meta tensors for all that the checkpoint holds, and `needed` has those that are read. `dialects`
    and `whole_dialects` go by stem: the first are those of this rank's share, and the second the checkpoint's own.
    """

    def __init__(self, shard: LayerShard) -> None:
        self._shard = shard
        with self._naming_the_layer():
            by_projection = shard.quantization.of_experts(shard.name, shard.total_experts, shard.projections)
        self.is_fused = by_projection.get("gate", by_projection["up"]) == by_projection["up"]
        self._stems = _FUSED if self.is_fused else _APART
        self.whole_dialects = {self._stems[projection]: dialect for projection, dialect in by_projection.items()}
        self.dialects = {
            stem: dialect.for_share(shard.intermediate, shard.width) if shard.tp_size > 1 else dialect
            for stem, dialect in self.whole_dialects.items()
        }
        self.declared: dict[str, torch.Tensor] = {}
        self._names: dict[str, dict[str, str]] = {}  # by stem, the declared name of each suffix that is read
        for stem, projection in {self._stems[projection]: projection for projection in by_projection}.items():
            self._declare(stem, projection)
        self.needed = {name: self.declared[name] for names in self._names.values() for name in names.values()}

    def _declare(self, stem: str, projection: str) -> None:
        """Add a stem's tensors to `declared`, and note which of them are read."""
        shard = self._shard
        dialect = self.dialects[stem]
        experts = len(shard.expert_ids)
        rows, columns = shard.shape(projection)
        copies = len(shard.projections) - 1 if stem == "w13" else 0
        tensors = dialect.declare(experts, rows, columns, copies)
        read = [suffix for suffix, stored in dialect.tensors.items() if stored.is_read]
        if shard.has_bias:
            tensors["bias"] = torch.empty(experts, max(copies, 1) * rows, dtype=torch.float32, device="meta")
            read.append("bias")
        self.declared |= {f"{stem}_{suffix}": tensor for suffix, tensor in tensors.items()}
        self._names[stem] = {suffix: f"{stem}_{suffix}" for suffix in read}

    def check(self) -> None:
        """Raise unless this rank can serve its share."""
        shard = self._shard
        unit = max(dialect.unit for dialect in self.dialects.values())
        if shard.tp_size > 1 and shard.intermediate % unit:
            whole = shard.intermediate * shard.tp_size
            sizes = [size for size in range(1, 17) if size == 1 or self._divides_among(size)]
            raise PluginError(
                f"moe-plugin: {shard.name} is quantized in blocks of {unit}, and dividing its intermediate size of "
                f"{whole} among {shard.tp_size} ranks would cut one. Use a tensor parallel size of "
                f"{listed(map(str, sizes))}, or expert parallelism."
            )
        for projection in shard.projections:
            _, columns = shard.shape(projection)
            problem = self.dialects[self._stems[projection]].refusal(columns)
            if problem:
                raise PluginError(f"moe-plugin: cannot use the experts of {shard.name}: {problem}")

    def _divides_among(self, ranks: int) -> bool:
        """Return whether that many ranks can divide the intermediate size without cutting a block."""
        share, left_over = divmod(self._shard.intermediate * self._shard.tp_size, ranks)
        units = (dialect.for_share(share, self._shard.width).unit for dialect in self.whole_dialects.values())
        return not left_over and all(share % unit == 0 for unit in units)

    def read(self, tensors: Tensors) -> LayerDefinition:
        """Return the layer that the `needed` tensors define, with or without their data.

        An expert is converted only when it is packed.
        """
        return self._shard.define({name: self._weight(tensors, name) for name in self._shard.projections})

    def _weight(self, tensors: Tensors, projection: str) -> Weight:
        stem = self._stems[projection]
        _, columns = self._shard.shape(projection)
        with self._naming_the_layer():
            parts = {suffix: self._part(name, tensors[name], projection) for suffix, name in self._names[stem].items()}

        def read(change: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
            changed = {suffix: change(part) for suffix, part in parts.items()}
            with self._naming_the_layer():
                return self.dialects[stem].read(changed, columns, changed.get("bias"))

        preview = read(lambda part: part.to("meta"))
        return LazyWeight(preview, lambda expert: read(lambda part: part[expert, None])._expert(0))

    def _part(self, name: str, tensor: torch.Tensor, projection: str) -> torch.Tensor:
        """Return one projection's part of a declared tensor, which may hold both gate and up."""
        shard = self._shard
        if projection == "down" or not (shard.gated and self.is_fused):
            return tensor
        half = shard.projections.index(projection)
        axis = tensor.dim() - 1 if self.dialects["w13"].rows_last else 1
        if shard.interleaved and tensor.shape[axis] > 2:
            if tensor.shape[axis] != 2 * shard.intermediate:
                raise ValueError(f"{name} packs several rows together, so gate and up rows cannot be told apart")
            return tensor.unflatten(axis, (-1, 2)).select(axis + 1, half)
        return tensor.chunk(2, axis)[half]

    def missing(self, name: str, mask: torch.Tensor) -> PluginError:
        """Return an error that names what a needed tensor lacks. `mask` has the elements that were never loaded."""
        shard = self._shard
        stem, suffix = name.split("_", 1)
        first, *others = [index for index, expert in enumerate(mask) if expert.any()]
        projections = [projection for projection in shard.projections if self._stems[projection] == stem]
        parts = ((projection, self._part(name, mask, projection)[first]) for projection in projections)
        projection, part = next((projection, part) for projection, part in parts if part.any())
        lacks = "lacks" if part.all() else "holds only a part of"
        more = f", and for {len(others)} more" if others else ""
        return PluginError(
            f"moe-plugin: the checkpoint {lacks} the {projection} projection's {suffix} ({name}) for expert "
            f"{shard.expert_ids[first]} of {shard.name}{more}. "
            "Check that it has all its files, and that its config.json describes them."
        )

    def made_up(self) -> LayerDefinition:
        """Return a layer of dummy weights, small enough to keep outputs finite. Experts share one sample."""
        generator = torch.Generator().manual_seed(0)

        def sample(name: str, declared: torch.Tensor) -> torch.Tensor:
            shape = declared.shape[1:]
            dtype = declared.dtype
            if "scale" in name:
                value = _dummy_scale(declared)
                if self.dialects[name.partition("_")[0]].scales_divide:
                    value = 1 / value
                return torch.full(shape, value, device="cpu").to(dtype)
            if dtype.is_floating_point:
                values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") / 64
                return values.to(torch.bfloat16 if dtype == torch.float32 else dtype)
            limits = torch.iinfo(dtype)
            return torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype, device="cpu")

        return self.read({name: sample(name, tensor).expand_as(tensor) for name, tensor in self.needed.items()})

    @contextlib.contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        """Turn a dialect's complaint into an error that names the layer and a remedy."""
        try:
            yield
        except (ValueError, TypeError) as error:
            remedy = "Use another checkpoint, or take the experts from a GGUF file with --moe-gguf."
            raise PluginError(f"moe-plugin: cannot use the experts of {self._shard.name}: {error}. {remedy}") from error


def _dummy_scale(declared: torch.Tensor) -> float:
    if declared.dim() < 3:  # a scale of the whole matrix
        return 1
    if declared.dtype == torch.uint8:
        return 115  # 2^-12 in E8M0
    return 2**-9
