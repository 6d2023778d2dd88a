"""The table of formats."""

from moe_plugin.core.formats.description import STEP_COLUMNS, TILE_ROWS, Codec, Format
from moe_plugin.core.formats.floats import FLOAT_FORMATS
from moe_plugin.core.formats.gguf_types import GGUF_FORMATS
from moe_plugin.core.formats.ik_types import IK_FORMATS
from moe_plugin.core.formats.integers import INT4, INT8
from moe_plugin.core.formats.interleaved_types import INTERLEAVED
from moe_plugin.core.formats.interleaving import Interleaving
from moe_plugin.core.formats.trellis_types import TRELLIS_FORMATS

__all__ = ["FORMATS", "INTERLEAVED", "STEP_COLUMNS", "TILE_ROWS", "Codec", "Format", "Interleaving"]

FORMATS = {format.name: format for format in (*FLOAT_FORMATS, INT4, INT8, *GGUF_FORMATS, *IK_FORMATS, *TRELLIS_FORMATS)}
