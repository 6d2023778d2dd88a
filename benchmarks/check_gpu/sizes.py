"""How much each part does."""

from dataclasses import dataclass

from moe_plugin.core.formats import FORMATS
from moe_plugin.tools.bench.workload import SHAPES, Shape

_QWEN, _KIMI = SHAPES["qwen3-30b-a3b"], SHAPES["kimi-k2"]


@dataclass(frozen=True)
class Sizes:
    formats: tuple[str, ...]  # to compile and check
    rounds: int
    shape: Shape
    layers: int
    stacked_shape: Shape  # of each of those; the GPU holds half of its experts
    adapting_layers: int  # of `shape`
    recovery_tokens: int  # a multiple of 4, from 16
    attention_us: float
    most_attention_bytes: int
    hand_off_widths: tuple[int, ...]
    kernels: tuple[tuple[str, str, Shape], ...]  # a model, a format and its shape
    kernel_tokens: tuple[int, ...]
    dense_formats: tuple[str, ...]
    dense_shapes: tuple[tuple[int, int], ...]  # rows and columns
    dense_tokens: tuple[int, ...]
    dense_bytes: int  # of the packed matrices that take turns
    peak_size: int  # of a square matrix
    prompt_tokens: int
    prompt_attention_us: float
    cpu_tokens: tuple[int, ...]
    pinned_bytes: int
    tests: tuple[str, ...]  # arguments for pytest


FULL = Sizes(
    formats=tuple(FORMATS),
    rounds=5,
    shape=_QWEN,
    layers=48,
    # A quarter of the experts, so that it fits a small machine. A step still reads more than any cache holds.
    stacked_shape=Shape(32, _QWEN.top_k, _QWEN.width, _QWEN.intermediate),
    adapting_layers=12,
    recovery_tokens=64,
    attention_us=200,
    most_attention_bytes=1 << 30,
    hand_off_widths=(_QWEN.width, _KIMI.width),
    kernels=(
        *(("Qwen3-30B", name, _QWEN) for name in ("int4", "fp8", "mxfp4", "nvfp4", "q4_k")),
        ("Kimi-K2", "int4", _KIMI),
    ),
    kernel_tokens=(1, 16, 4096),
    dense_formats=("q4_k", "q6_k", "q8_0"),
    dense_shapes=((1024, 2048), (2048, 4096), (5120, 2048)),  # a shared expert, and Qwen3-30B's o and qkv
    dense_tokens=(1, 8, 64, 512),
    dense_bytes=192 << 20,
    peak_size=8192,
    prompt_tokens=4096,
    prompt_attention_us=2000,
    cpu_tokens=(1, 256),
    pinned_bytes=8 << 30,
    tests=("tests/kernels", "tests/serving"),
)

_SMALL = Shape(8, 4, 64, 32)
TINY = Sizes(
    formats=("int4",),
    rounds=1,
    shape=_SMALL,
    layers=2,
    stacked_shape=_SMALL,
    adapting_layers=1,
    recovery_tokens=16,
    attention_us=10,
    most_attention_bytes=1 << 16,
    hand_off_widths=(64,),
    kernels=(("tiny", "int4", _SMALL),),
    kernel_tokens=(1, 17),
    dense_formats=("int4",),
    dense_shapes=((32, 64),),
    dense_tokens=(1, 17),
    dense_bytes=2000,
    peak_size=32,
    prompt_tokens=20,
    prompt_attention_us=80,
    cpu_tokens=(1,),
    pinned_bytes=1 << 20,
    tests=("tests/kernels/cuda/test_split.py", "-k", "says_of_itself or has_a_limit"),
)
