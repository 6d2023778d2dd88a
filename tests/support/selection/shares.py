"""Each codec is a library of its own on each tier and under each sanitizer, so most of them get only a share."""

import functools

from moe_plugin.core.formats import FORMATS
from support import formats

CODECS = [codec for format in FORMATS.values() for codec in format.codecs]
# These are many, and differ little. The best tier runs them all, and elsewhere they need --exhaustive.
COMMON = [codec for codec in CODECS if not codec.header.startswith(("narrow_groups.h", "gguf/ik_"))]
ON_GPUS = [*COMMON, FORMATS["iq5_ks"].codec]  # which has a scale for each row, and a long codebook
# Sanitizers are for the runtime. The interpreter checks the bounds and the alignment of each kind of codec.
UNDER_SANITIZERS = [FORMATS[name].codec for name in ("bf16", "int4", "mxfp4")]
# Codecs are of one kind if they are in one header.
KINDS = {codec.header: [other for other in COMMON if other.header == codec.header] for codec in COMMON}
# Other tiers have these ones' vectors and dot products, so emulating them needs --exhaustive.
SELDOM_EMULATED = ("avx_vnni", "avx512_vnni")
# Tests that run on every tier use these whatever their parameters, so they are compiled in any case.
_EVERYWHERE = ("bf16", "fp16", "fp8", "fp8-1x32", "int4", "int8", "mxfp4", "gguf_mxfp4")


@functools.cache
def codec_of(case):
    return formats.sample(case, (1, 32, 256)).weight()._encoding.codec


def codecs_named_in(parameters):
    for value in parameters:
        if isinstance(value, tuple):
            yield from codecs_named_in(value)
        elif isinstance(value, str) and value in formats.TABLE:
            yield codec_of(value)


def one_of_each_kind(turn):
    return [kind[turn % len(kind)] for kind in KINDS.values()]


def share(turn):
    """Successive turns go through all the common codecs."""
    return list(dict.fromkeys([*map(codec_of, _EVERYWHERE), *one_of_each_kind(turn)]))


# The interpreter of PTX has the first turn. These further formats are widely used, or unlike the rest of their kind.
_ALSO_ON_EMULATED_GPU = ("nvfp4", "q8_0", "q4_k", "iq5_ks")
ON_EMULATED_GPU = list(dict.fromkeys([*share(1), *(FORMATS[name].codec for name in _ALSO_ON_EMULATED_GPU)]))
