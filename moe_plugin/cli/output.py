"""What the commands share: `--json`, and errors without a traceback."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from moe_plugin.util.errors import PluginError

if TYPE_CHECKING:
    from moe_plugin.core.formats import Format

DeviceOption = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, vulkan or vulkan:N.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


@contextlib.contextmanager
def reporting_errors(as_json: bool) -> Iterator[None]:
    """Turn an expected error into a message and an exit status: 2 for bad input, and otherwise 1."""
    try:
        yield
    except (PluginError, ValueError, OSError) as error:  # the last is of a path that cannot be used
        if as_json:
            print_json({"error": str(error)})
        typer.echo(f"moe-plugin: error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None


def chosen_formats(names: Sequence[str], runs: Callable[["Format"], bool]) -> list["Format"]:
    """Return the formats that `--format` names. `all` stands for those that a device `runs`."""
    from moe_plugin.core.formats import FORMATS
    from moe_plugin.util.checks import check_choice

    for name in names:
        check_choice("--format", name, [*FORMATS, "all"])
    if "all" in names:
        return list(filter(runs, FORMATS.values()))
    return [FORMATS[name] for name in dict.fromkeys(names)]
