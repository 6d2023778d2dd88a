"""What `moe-plugin doctor` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    status: Literal["ok", "warning", "error"] = "ok"
    remedy: str | None = None
    checked: bool = True  # it is not, if the machine has no use for it
