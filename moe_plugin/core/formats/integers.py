"""Integer codes with a float scale for each group of columns."""

import torch

from moe_plugin.core.formats.description import Codec, Format, Scales, random_bytes, unpack_nibbles
from moe_plugin.util.checks import FLOAT_DTYPES

_GROUP_SCALES = Scales(FLOAT_DTYPES, default_block=(1, 32), column_multiple=16)

INT4 = Format(
    "int4",
    Codec("int4.h", "Int4"),
    dtypes=(torch.uint8, torch.int32),
    unit_columns=2,
    unit_bytes=1,
    decode=lambda data: unpack_nibbles(data).double(),
    sample=random_bytes,
    scales=_GROUP_SCALES,
    default_zero_point=8,
    zero_point_codec=Codec("int4.h", "Int4ZeroPoint"),
    narrow_codecs=(Codec("narrow_groups.h", "NarrowInt4"), Codec("narrow_groups.h", "NarrowInt4ZeroPoint")),
)

INT8 = Format(
    "int8",
    Codec("int8.h", "Int8"),
    dtypes=(torch.int8,),
    unit_columns=1,
    unit_bytes=1,
    decode=lambda data: data.view(torch.int8).double() + 128,
    sample=random_bytes,
    scales=_GROUP_SCALES,
    default_zero_point=128,
    zero_point_codec=Codec("int8.h", "Int8ZeroPoint"),
    narrow_codecs=(Codec("narrow_groups.h", "NarrowInt8"), Codec("narrow_groups.h", "NarrowInt8ZeroPoint")),
)
