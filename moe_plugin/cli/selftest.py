"""`moe-plugin selftest`: its options, and the printing of its outcomes."""

import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from moe_plugin.cli.output import DeviceOption, JsonOption, chosen_formats, print_json, reporting_errors

if TYPE_CHECKING:
    from moe_plugin.tools.selftest import Outcome


def selftest(
    device: DeviceOption = "cpu",
    formats: Annotated[list[str] | None, typer.Option("--format", help="Repeatable. By default, all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Check every format and activation against float64. On a GPU also the split, and on CUDA graphs and streaming."""
    from moe_plugin.backends.registry import open_backend
    from moe_plugin.tools import selftest as checks

    outcomes: list[checks.Outcome] = []
    with reporting_errors(as_json):
        backend = open_backend("--device", device)
        chosen = chosen_formats(formats or ["all"], backend.runs)
        for subject, group in itertools.groupby(checks.run(backend, chosen), lambda outcome: outcome.subject):
            row = list(group)
            outcomes += row
            if not as_json:
                print(f"{subject:22}", "  ".join(map(_cell, row)), flush=True)
    failures = [outcome for outcome in outcomes if outcome.problem]
    name = backend.name
    if as_json:
        print_json({"ok": not failures, "device": name, "outcomes": outcomes})
    else:
        for failure in failures:
            print(f"{failure.subject}, {failure.check}: {failure.problem}")
        print(f"{len(outcomes) - len(failures)} of {len(outcomes)} checks passed on {name}")
    raise typer.Exit(1 if failures else 0)


def _cell(outcome: "Outcome") -> str:
    result = "FAILED" if outcome.problem else f"{outcome.error:.2%}"
    return f"{outcome.check} {result}"
