"""The `moe-plugin` command.

Torch takes seconds to import. So a module that declares a command imports what does the work only once it is called.
"""

from importlib import metadata
from typing import Annotated

import typer

from moe_plugin.cli import bench, build, doctor, plan_options, selftest, store

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (doctor.doctor, build.build, selftest.selftest, bench.bench, plan_options.plan):
    app.command()(command)
app.add_typer(store.app, name="store")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"moe-plugin {metadata.version('moe-plugin')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Check, prepare and measure this machine for moe-plugin."""
