"""What a layer of experts computes, whichever back end runs it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from moe_plugin.core.activation import ACTIVATIONS, Activation
from moe_plugin.core.formats import Format
from moe_plugin.core.weight import Encoding, SourceMatrix, Weight
from moe_plugin.util.checks import shape_error

PRECISIONS = ("fast", "precise")


@dataclass(frozen=True)
class LayerDefinition:
    """A layer's projections and activation, checked to fit each other."""

    gate: Weight | None
    up: Weight
    down: Weight
    activation: Activation
    weight_on_input: bool = False
    # Called with the projection's name, the expert, the format and the matrix just after a matrix has been packed.
    # By then the packing threads have brought it into memory.
    inspect: Callable[[str, int, Format, SourceMatrix], None] | None = None

    def __post_init__(self) -> None:
        for name, weight in (("gate", self.gate), ("up", self.up), ("down", self.down)):
            if not isinstance(weight, Weight) and (name != "gate" or weight is not None):
                raise TypeError(f"{name}: expected a moe_plugin.Weight, got {type(weight).__name__}")
        experts, intermediate, width = self.up._shape
        for name, weight, expected in (
            ("gate", self.gate, [experts, intermediate, width]),
            ("down", self.down, [experts, width, intermediate]),
        ):
            if weight and list(weight._shape) != expected:
                raise shape_error(name, f"{expected} once unpacked, to go with up", weight._shape)
        name = self.activation.name
        if ACTIVATIONS[name].gated and self.gate is None:
            raise ValueError(f"gate: expected a Weight for activation {name}, got None; ungated experts use relu2")
        if not ACTIVATIONS[name].gated and self.gate is not None:
            raise ValueError(f"gate: expected None for activation {name}, which is ungated, got a Weight")

    def recoded(self) -> "LayerDefinition":
        """Return the same layer, with its grid formats set to be packed with their points looked up."""
        gate = self.gate._recoded() if self.gate else None
        return replace(self, gate=gate, up=self.up._recoded(), down=self.down._recoded())

    @property
    def projections(self) -> tuple[Weight | None, Weight, Weight]:
        """Gate, up and down, in that order. An ungated layer has None for its gate."""
        return self.gate, self.up, self.down

    @property
    def weights(self) -> list[Weight]:
        """The projections that the layer has."""
        return [weight for weight in self.projections if weight]

    @property
    def encodings(self) -> tuple[Encoding | None, ...]:
        return tuple(weight._encoding if weight else None for weight in self.projections)

    @property
    def experts(self) -> int:
        return self.up._shape[0]

    @property
    def width(self) -> int:
        """The size of a token's input and output."""
        return self.up._shape[2]

    @property
    def source_bytes(self) -> int:
        """The size of the layer's tensors in the checkpoint."""
        return sum(weight._source_bytes for weight in self.weights)
