"""The further interface of a back end whose GPU is also the engine's."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from moe_plugin.backends.base import Backend, Layer, Options, Split
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.core.weight import Weight


class EngineGpu(Backend):
    """A GPU on which torch computes too. The engine's graphs can hold its layers, and both share its memory."""

    @staticmethod
    @abstractmethod
    def planned_bytes(shape: tuple[int, int], expert_bytes: int, batch_tokens: int, split: Split) -> tuple[int, int]:
        """Return the size of its buffers on the device and in RAM, for experts whose up matrix has that shape."""

    @staticmethod
    @abstractmethod
    def page_table_bytes(pinned_bytes: int) -> int:
        """Return the device's own memory that it takes to map that much pinned RAM."""

    @abstractmethod
    def pinnable_bytes(self, options: Options) -> int:
        """Return how much more RAM it may pin."""

    @abstractmethod
    def keeps_packed(self, weights: Sequence[Weight], options: Options, in_ram: bool = False) -> bool:
        """Check and time the kernels of a linear layer, and return whether `build_linear` will keep it packed.

        Meta tensors will do.
        """

    @abstractmethod
    def build_linear(self, weights: Sequence[Weight], options: Options, in_ram: bool = False) -> PackedLinear:
        """Return a linear layer. `in_ram` is for an embedding, which is never multiplied and can stay in pinned RAM."""

    @abstractmethod
    def finish_loading(self) -> None:
        """Leave the engine room to pin memory of its own. A server calls this once a model's layers are built."""

    @abstractmethod
    def sleep(self, layers: Sequence[Layer]) -> int:
        """Free the memory of all its layers, and return how many bytes that was. No upload may be under way."""

    @abstractmethod
    def wake(self, layers: Sequence[Layer]) -> None:
        """Restore what `sleep` has freed. After a failure, it may be called again."""

    @abstractmethod
    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Return a function that replays this one's work as a graph."""
