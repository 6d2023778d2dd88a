"""The two reports, which are whole and up to date after every part."""

import dataclasses
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from check_gpu.findings import Figure
from check_gpu.schedule import Part

Status = Literal["not run", "running", "passed", "failed", "crashed", "timed out", "interrupted"]
_MOST_PROBLEMS = 20  # of a part, in the readable report


@dataclass
class Outcome:
    status: Status = "not run"
    seconds: float = 0
    figures: list[Figure] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Report:
    def __init__(self, folder: Path, parts: Sequence[Part], is_tiny: bool = False) -> None:
        self.folder, self.is_tiny, self._started = folder, is_tiny, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self._outcomes = {part: Outcome() for part in parts}
        self._problem: str | None = None
        folder.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def is_ok(self) -> bool:
        return all(outcome.status == "passed" for outcome in self._outcomes.values())

    def record(self, part: Part, outcome: Outcome) -> None:
        self._outcomes[part] = outcome
        self._write()

    def stop(self, problem: str) -> None:
        self._problem = problem
        self._write()

    def text(self) -> str:
        aims = [figure.meets_aim for outcome in self._outcomes.values() for figure in outcome.figures]
        passed = sum(outcome.status == "passed" for outcome in self._outcomes.values())
        lines = [
            f"check-gpu, {self._started}: {passed} of {len(self._outcomes)} parts passed in "
            f"{sum(outcome.seconds for outcome in self._outcomes.values()):.0f} s, and {aims.count(True)} of "
            f"{len(aims) - aims.count(None)} aims were met."
        ]
        lines += ["The sizes were tiny, so the figures mean nothing."] * self.is_tiny
        lines += [f"It stopped: {self._problem}"] if self._problem else []
        for part, outcome in self._outcomes.items():
            lines += ["", f"{part.name}: {outcome.status}, {outcome.seconds:.0f} s. {part.title}."]
            width = max((len(figure.name) for figure in outcome.figures), default=0)
            lines += [f"  {figure.name:{width}}  {_describe(figure)}" for figure in outcome.figures]
            shown = outcome.problems[:_MOST_PROBLEMS]
            lines += ["  PROBLEM: " + problem.replace("\n", "\n    ") for problem in shown]
            if more := len(outcome.problems) - len(shown):
                lines.append(f"  and {more} more in report.json")
        return "\n".join(lines) + "\n"

    def _fields(self) -> dict[str, Any]:
        parts = [
            {
                "name": part.name,
                "title": part.title,
                **dataclasses.asdict(outcome),
                "figures": [{**dataclasses.asdict(each), "meets_aim": each.meets_aim} for each in outcome.figures],
            }
            for part, outcome in self._outcomes.items()
        ]
        return {
            "ok": self.is_ok,
            "started": self._started,
            "tiny": self.is_tiny,
            "problem": self._problem,
            "parts": parts,
        }

    def _write(self) -> None:
        for name, content in {"report.json": json.dumps(self._fields(), indent=2), "report.txt": self.text()}.items():
            (unfinished := self.folder / f".{name}").write_text(content, encoding="utf-8")
            unfinished.replace(self.folder / name)


def _describe(figure: Figure) -> str:
    if isinstance(figure.value, str):
        return figure.value
    number = f"{figure.value:,.0f}" if abs(figure.value) >= 100 else f"{figure.value:.3g}"
    text = f"{number} {figure.unit}".strip()
    if figure.meets_aim is None:
        return text
    aim = f"at most {figure.at_most:g}" if figure.at_least is None else f"at least {figure.at_least:g}"
    return f"{text}   (aim: {aim}; {'met' if figure.meets_aim else 'MISSED'})"
