"""`moe-plugin doctor`: the printing of its report."""

from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moe_plugin.cli.output import JsonOption, print_json

if TYPE_CHECKING:
    from moe_plugin.tools.doctor import Report

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def doctor(as_json: JsonOption = False) -> None:
    """Check the CPU, compiler, kernels, engines and GPU, and name the placements that will work, or the remedy."""
    from moe_plugin.tools.doctor import examine

    report = examine()
    if as_json:
        print_json({"ok": report.is_healthy, "findings": report.findings, "placements": report.placements})
    else:
        _print(report)
    raise typer.Exit(0 if report.is_healthy else 1)


def _print(report: "Report") -> None:
    table = Table.grid(padding=(0, 2))
    for finding in report.findings:
        status = Text(finding.status, _COLOURS[finding.status]) if finding.checked else Text("-")
        text = Text(f"{finding.found}\n{finding.remedy}" if finding.remedy else finding.found, overflow="fold")
        table.add_row(status, finding.subject, text)
    Console().print(table)
    if not report.placements:
        print("\nNo placement can be served here yet. The remedies are above.")
        return
    print("\nReady, as far as the int4 kernels and the engine's hooks show:")
    for placement in report.placements:
        print(f"  {placement.engine} with {placement.flags}: experts on {placement.runs_on}")
    print("`moe-plugin plan MODEL` says what fits, and `moe-plugin selftest` checks every format.")
