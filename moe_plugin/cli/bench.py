from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from moe_plugin.bench import SHAPES, Bench, Result
from moe_plugin.checks import check_choice
from moe_plugin.cli.output import JsonOption, chosen_formats, print_json, reporting_errors
from moe_plugin.machine.tiers import cpu_name


def bench(
    formats: Annotated[list[str] | None, typer.Option("--format", help="Repeatable, or all. By default, int4.")] = None,
    shape: Annotated[str, typer.Option(help=f"Whose layer: {', '.join(SHAPES)}.")] = "qwen3-30b-a3b",
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=1 << 17, help="Repeatable. By default, 1, 8, 64, 512.")
    ] = None,
    precision: Annotated[str, typer.Option(help="fast or precise.")] = "fast",
    threads: Annotated[int | None, typer.Option(help="By default, one for each physical core.")] = None,
    isa: Annotated[str | None, typer.Option(help="By default, the CPU's best tier.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Figures are medians over these.")] = 11,
    as_json: JsonOption = False,
) -> None:
    """Time one layer of experts, beside this machine's memory bandwidth and multiply-add peak."""
    results = []
    with reporting_errors(as_json):
        check_choice("--shape", shape, SHAPES)
        for format in chosen_formats(formats or ["int4"]):
            results.append(Bench(format, SHAPES[shape], precision, threads, isa).run(tokens or [1, 8, 64, 512], rounds))
            if not as_json:
                _print(shape, results[-1])
    if as_json:
        print_json({"cpu": cpu_name(), "shape": {"name": shape, **vars(SHAPES[shape])}, "results": results})


def _print(shape: str, result: Result) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("tokens", "ms", "GB/s", "of read", "Gop/s", f"of {result.peak} peak"):
        table.add_column(heading, justify="right")
    for row in result.timings:
        figures = (
            f"{row.gb_per_s:.1f}",
            f"{row.share_of_read:.0%}",
            f"{row.gop_per_s:.0f}",
            f"{row.share_of_peak:.0%}",
        )
        table.add_row(str(row.tokens), f"{row.ms:.3f}", *figures)
    peaks = ", ".join(f"{name.replace('_', ' ')} {rate:.0f}" for name, rate in result.peaks_gop_per_s.items())
    print(f"{result.kernel}, {shape}, {result.threads} threads of {cpu_name()}")
    print(f"limits: read {result.read_gb_per_s:.1f} GB/s; Gop/s: {peaks}")
    Console().print(table)
    print(
        f"error {result.error:.2%}, overhead {result.overhead_us:.1f} µs a call, packed at "
        f"{result.pack_gb_per_s:.1f} GB/s into {result.bytes_held / result.bytes_stored:.3f} of the stored size\n"
    )
