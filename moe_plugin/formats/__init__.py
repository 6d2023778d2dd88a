"""The table of formats."""

from moe_plugin.formats.description import Codec, Format
from moe_plugin.formats.floats import BF16, FP16
from moe_plugin.formats.integers import INT4, INT8

__all__ = ["FORMATS", "Codec", "Format"]

FORMATS = {format.name: format for format in (BF16, FP16, INT4, INT8)}
