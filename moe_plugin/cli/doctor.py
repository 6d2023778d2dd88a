import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moe_plugin.cli.output import JsonOption, print_json

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def doctor(as_json: JsonOption = False) -> None:
    """Check the CPU, compiler, kernels, engines and GPU, and give the remedy for whatever is wrong."""
    from moe_plugin.tools.doctor import examine

    findings = list(examine())
    healthy = all(finding.status != "error" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": findings})
    else:
        table = Table.grid(padding=(0, 2))
        for finding in findings:
            text = Text(f"{finding.found}\n{finding.remedy}" if finding.remedy else finding.found, overflow="fold")
            table.add_row(Text(finding.status, _COLOURS[finding.status]), finding.subject, text)
        Console().print(table)
    raise typer.Exit(0 if healthy else 1)
