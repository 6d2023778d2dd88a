"""What a part finds. Each is a line of a file as soon as it is known, so a crash loses none."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | str
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def meets_aim(self) -> bool | None:
        """None if it has none. A missed aim is reported, and fails nothing."""
        if isinstance(self.value, str) or (self.at_most is None and self.at_least is None):
            return None
        least = -math.inf if self.at_least is None else self.at_least
        return least <= self.value <= (math.inf if self.at_most is None else self.at_most)


@dataclass(frozen=True)
class Problem:
    """It fails its part, which goes on."""

    text: str


Finding = Figure | Problem


def append(path: Path, finding: Finding) -> None:
    if isinstance(finding, Figure) and not isinstance(finding.value, str) and not math.isfinite(finding.value):
        finding = Problem(f"{finding.name} is {finding.value}")  # which JSON cannot hold
    with path.open("a") as file:
        file.write(json.dumps(dataclasses.asdict(finding)) + "\n")


def whole_lines(path: Path) -> list[str]:
    """Without the one that its writer may have been killed in."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


def read(path: Path) -> list[Finding]:
    return [
        Problem(**fields) if "text" in fields else Figure(**fields) for fields in map(json.loads, whole_lines(path))
    ]
