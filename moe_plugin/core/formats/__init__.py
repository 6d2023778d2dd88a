"""The table of formats."""

from moe_plugin.core.formats.description import STEP_COLUMNS, TILE_ROWS, Codec, Format
from moe_plugin.core.formats.floats import FLOAT_FORMATS
from moe_plugin.core.formats.gguf_types import GGUF_FORMATS
from moe_plugin.core.formats.ik_types import IK_FORMATS
from moe_plugin.core.formats.integers import INT4, INT8

__all__ = ["FORMATS", "STEP_COLUMNS", "TILE_ROWS", "Codec", "Format"]

FORMATS = {format.name: format for format in (*FLOAT_FORMATS, INT4, INT8, *GGUF_FORMATS, *IK_FORMATS)}
