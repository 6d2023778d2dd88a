"""The `moe-plugin` command."""

import typer

from moe_plugin.cli import bench, build, doctor, plan, selftest, store

app = typer.Typer(
    help="Check, prepare and measure this machine for moe-plugin.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (doctor.doctor, build.build, selftest.selftest, bench.bench, plan.plan):
    app.command()(command)
app.add_typer(store.app, name="store")
