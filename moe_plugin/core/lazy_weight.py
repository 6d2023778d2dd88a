"""A weight whose experts are converted one at a time, as they are packed."""

from collections.abc import Callable

from moe_plugin.core.weight import SourceMatrix, Weight


class LazyWeight(Weight):
    """A weight that has the shape and encoding of `preview`, and gets each expert from `convert`.

    Converting a whole layer at once would cost its memory, and more time in page faults than the conversion takes.
    """

    _is_meta = False

    def __init__(self, preview: Weight, convert: Callable[[int], SourceMatrix]) -> None:
        vars(self).update(vars(preview))
        self._convert = convert

    def _expert(self, index: int) -> SourceMatrix:
        return self._convert(index)
