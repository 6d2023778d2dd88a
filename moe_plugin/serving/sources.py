"""Where a layer's weights come from."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import torch

from moe_plugin.errors import PluginError
from moe_plugin.lazy_weight import LazyWeight
from moe_plugin.serving import dialects
from moe_plugin.serving.spec import LayerSpec
from moe_plugin.serving.staging import Spare, Staging
from moe_plugin.serving.stand_in import StandIn
from moe_plugin.weight import Weight

Weights = dict[str, Weight]  # by projection


class Source(Protocol):
    def preview(self) -> Weights:
        """Weights with the right formats and shapes, but perhaps with no data."""

    def parameter(self, name: str) -> torch.Tensor:
        """What the engine's loader is to write this declared tensor to."""

    def finish(self, router: torch.Tensor | None) -> None:
        """Called when the engine has read its checkpoint, if the weights have not been delivered by then."""


def discarding(declared: torch.Tensor) -> torch.Tensor:
    """For a tensor that is not needed. Loaders read activation scales back, so those at least are real."""
    if declared.dim() < 3:
        return torch.ones(declared.shape, dtype=declared.dtype, device="cpu")
    return StandIn(declared, lambda *_: None)


class CheckpointSource:
    """The engine's own checkpoint, through the engine's own loader."""

    def __init__(
        self, spec: LayerSpec, declared: Mapping[str, torch.Tensor], deliver: Callable[[Weights], None], spare: Spare
    ) -> None:
        self._spec, self._declared, self._deliver = spec, declared, deliver
        self._dialect, self._suffixes = dialects.recognise(declared, spec)
        self._needed = {
            f"{stem}_{suffix}": declared[f"{stem}_{suffix}"] for stem in ("w13", "w2") for suffix in self._suffixes
        }
        self._staging = Staging(spec.name, self._needed, lambda tensors: deliver(self._weights(tensors)), spare)

    def preview(self) -> Weights:
        return self._weights(self._needed)

    def parameter(self, name: str) -> torch.Tensor:
        return self._staging.stand_in(name) if name in self._needed else discarding(self._declared[name])

    def finish(self, router: torch.Tensor | None) -> None:
        name, mask = self._staging.unwritten() or ("", None)
        assert mask is not None
        stem, suffix = name.split("_", 1)
        lacking = [index for index, expert in enumerate(mask) if expert.any()]
        candidates = self._spec.projections[-1:] if stem == "w2" else self._spec.projections[:-1]
        parts = {
            projection: self._dialect.part(name, mask, projection, self._spec)[lacking[0]] for projection in candidates
        }
        projection, part = next((projection, part) for projection, part in parts.items() if part.any())
        raise PluginError(
            f"moe-plugin: the checkpoint {'lacks' if part.all() else 'holds only a part of'} the {projection} "
            f"projection's {suffix} ({name}) for expert {self._spec.expert_ids[lacking[0]]} of {self._spec.name}"
            f"{f', and for {len(lacking) - 1} more' if len(lacking) > 1 else ''}. "
            "It is incomplete or does not match its config.json: download it again."
        )

    def _weights(self, tensors: Mapping[str, torch.Tensor]) -> Weights:
        return {projection: self._weight(tensors, projection) for projection in self._spec.projections}

    def _weight(self, tensors: Mapping[str, torch.Tensor], projection: str) -> Weight:
        stem, (rows, columns) = "w2" if projection == "down" else "w13", self._spec.shape(projection)
        with self._naming_the_layer():
            parts = {
                suffix: self._dialect.part(suffix, tensors[f"{stem}_{suffix}"], projection, self._spec)
                for suffix in self._suffixes
            }

        def read(change: Callable[[torch.Tensor], torch.Tensor]) -> Weight:
            changed = {suffix: change(part) for suffix, part in parts.items()}
            with self._naming_the_layer():
                weight = Weight(**self._dialect.read(changed, columns, self._spec), bias=changed.get("bias"))
                if weight._shape[1:] != (rows, columns):
                    raise ValueError(f"{projection} should be {rows} x {columns}, but is {list(weight._shape[1:])}")
            return weight

        preview = read(lambda part: part.to("meta"))
        return LazyWeight(preview, lambda expert: read(lambda part: part[expert, None])._expert(0))

    @contextlib.contextmanager
    def _naming_the_layer(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            problem = f"moe-plugin: cannot use the {self._dialect.name} experts of {self._spec.name}: {error}."
            if self._spec.tp_size > 1:
                problem += " If this rank's share cuts a block, use another tensor parallel size or expert parallelism."
            raise PluginError(problem) from error


class DummySource(CheckpointSource):
    """Made-up weights of the checkpoint's format, small enough to keep outputs finite. Experts share one sample."""

    def finish(self, router: torch.Tensor | None) -> None:
        generator = torch.Generator().manual_seed(0)

        def sample(name: str, declared: torch.Tensor) -> torch.Tensor:
            shape, dtype = declared.shape[1:], declared.dtype
            if "scale" in name:
                value = 1 if declared.dim() < 3 else 115 if dtype == torch.uint8 else 2**-9  # 115 is 2^-12 in E8M0
                return torch.full(shape, value, device="cpu").to(dtype)
            if dtype.is_floating_point:
                values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") / 64
                return values.to(torch.bfloat16 if dtype == torch.float32 else dtype)
            limits = torch.iinfo(dtype)
            return torch.randint(limits.min, limits.max, shape, generator=generator, dtype=dtype, device="cpu")

        self._deliver(self._weights({name: sample(name, each).expand_as(each) for name, each in self._needed.items()}))
