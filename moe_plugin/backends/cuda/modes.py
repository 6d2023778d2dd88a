"""The modes in which a CUDA layer can run, and the stepping down from one that fails its check to a slower one."""

import os
from collections.abc import Callable
from typing import NamedTuple

from moe_plugin.backends.base import LayerConfig, Split
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.cuda import workspace
from moe_plugin.core.formats import FORMATS
from moe_plugin.util.checks import check_choice
from moe_plugin.util.log import log

_KERNEL_VARIABLE = "MOE_PLUGIN_PREFILL_KERNEL"


class Mode(NamedTuple):
    """A choice of kernel for prompts, and of hand-off method."""

    is_pipelined: bool  # whether many tokens take the pipelined kernel, and not the plain one
    hand_off_method: str
    failed_check: str | None = None  # of the faster mode in whose place it runs


def allowed_modes(config: LayerConfig, split: Split) -> tuple[Mode, ...]:
    """Return the modes that the options allow, the fastest first."""
    kernel = config.options.prefill_kernel or os.environ.get(_KERNEL_VARIABLE) or "auto"
    check_choice(_KERNEL_VARIABLE, kernel, ("auto", "pipelined", "plain"))
    if kernel == "auto" and config.options.precision == "precise" and FORMATS["fp16"].codec in config.codecs:
        kernel = "plain"  # whose TF32 holds an fp16 weight at once, and keeps 22 bits of an input to bf16's 16
    if split is Split.HAND_OFF_ONLY:
        kernel = "plain"  # neither kernel runs
    pipelining = (True, False) if kernel == "auto" else (kernel == "pipelined",)
    wanted_method = workspace.hand_off_method(config.options)
    methods = [wanted_method]
    if wanted_method == "auto" and split is not Split.NONE:
        methods.append("host-functions")
    return tuple(Mode(is_pipelined, method) for method in methods for is_pipelined in pipelining)


def first_sound_mode(modes: tuple[Mode, ...], check: Callable[[Mode], None]) -> Mode:
    """Return the first mode that passes, with a warning for each step down. If none does, raise the first's error."""
    failures: dict[Mode, FailedCheckError] = {}
    for mode in modes:
        try:
            check(mode)
        except FailedCheckError as error:
            failures[mode] = error
            continue
        cause = failures.get(mode._replace(is_pipelined=True))
        if cause:
            log.warning("prompts will take the plain kernel, which is slower, since when pipelined, %s", cause)
        cause = failures.get(mode._replace(hand_off_method="auto"))
        if cause:
            log.warning(
                "layers will reach the CPU through host functions, which is slower, since with memory operations, %s",
                cause,
            )
        return mode._replace(failed_check=str(failures[modes[0]])) if failures else mode
    raise failures[modes[0]]
