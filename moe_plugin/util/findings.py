"""What `moe-plugin doctor` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    subject: str
    found: str
    status: Literal["ok", "warning", "error"] = "ok"
    remedy: str | None = None
    checked: bool = True  # False if the check does not apply to this machine
