"""How far a kernel's output may be from float64's."""

import torch

from moe_plugin.core import reference
from moe_plugin.util.errors import PluginError

TOLERANCE = {"fast": 2e-2, "precise": 5e-3}


class FailedCheckError(PluginError):
    """A kernel gave a wrong number in its check, or could not run."""


def require_agreement(
    kernel: str, actual: torch.Tensor, expected: torch.Tensor, precision: str, case: str, remedy: str
) -> None:
    """Raise FailedCheckError unless a kernel's output is within the tolerance of that precision."""
    allowed = TOLERANCE[precision]
    error = reference.relative_error(actual, expected)
    if not error <= allowed:
        raise FailedCheckError(
            f"the kernel {kernel} failed its start-up check {case}, with an error of {error:.2g} where "
            f"{allowed} is allowed. That points to the compiler or the hardware: {remedy}."
        )
