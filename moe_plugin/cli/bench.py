"""`moe-plugin bench`: its options, and the printing of its results."""

from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from moe_plugin.cli.output import DeviceOption, JsonOption, chosen_formats, print_json, reporting_errors

_USUAL_SHAPE = "qwen3-30b-a3b"


def bench(
    model: Annotated[
        str | None, typer.Argument(help="As for plan. Its own layers are timed on the CPU, from one thread to all.")
    ] = None,
    formats: Annotated[list[str] | None, typer.Option("--format", help="Repeatable, or all. By default, int4.")] = None,
    shape: Annotated[str, typer.Option(help="Whose layer: qwen3-30b-a3b, kimi-k2, granite-1b.")] = _USUAL_SHAPE,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=1 << 17, help="Repeatable. By default, 1, 8, 64, 512.")
    ] = None,
    precision: Annotated[str, typer.Option(help="fast or precise.")] = "fast",
    threads: Annotated[int | None, typer.Option(help="By default, one for each physical core.")] = None,
    isa: Annotated[str | None, typer.Option(help="By default, the CPU's best tier.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Figures are medians over these.")] = 11,
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
    group: Annotated[int | None, typer.Option(min=1, help="Columns to a scale, if not the format's usual.")] = None,
    zero_points: Annotated[bool, typer.Option("--zero-points", help="For int4 and int8.")] = False,
    recode: Annotated[bool, typer.Option("--recode", help="For iq1 to iq3, as --moe-recode on.")] = False,
) -> None:
    """Time one layer of experts, beside the device's memory bandwidth, and the CPU's multiply-add peak or torch."""
    from moe_plugin.backends.registry import open_backend
    from moe_plugin.host.tiers import cpu_name
    from moe_plugin.tools.bench.cpu import CpuBench
    from moe_plugin.tools.bench.gpu import GpuBench
    from moe_plugin.tools.bench.workload import SHAPES, grouped
    from moe_plugin.util.checks import check_choice

    if model is not None:
        layer_options = {
            "--format": formats,
            "--tokens": tokens,
            "--group": group,
            "--zero-points": zero_points,
            "--recode": recode,
            "--shape": shape != _USUAL_SHAPE,
            "--device": device != "cpu",
        }
        given = [option for option, value in layer_options.items() if value]
        with reporting_errors(as_json):
            if given:
                raise ValueError(f"{given[0]} is for a made-up layer. Leave it out, or leave out the model.")
            _bench_model(model, precision, threads, isa, rounds, as_json)
        return
    results = []
    with reporting_errors(as_json):
        check_choice("--shape", shape, SHAPES)
        backend = open_backend("--device", device)
        if recode and not backend.recodes:
            raise ValueError(f"--recode: {backend.title} has no kernels for that. Leave it out.")
        for format in chosen_formats(formats or ["int4"], backend.runs):
            bench_class = GpuBench if backend.is_gpu else CpuBench
            encoding = grouped(format, group, zero_points, recode)
            timed = bench_class(backend, encoding, SHAPES[shape], precision, threads, isa)
            results.append(timed.run(tokens or [1, 8, 64, 512], rounds))
            del timed  # before the next format's experts are packed
            if not as_json:
                _print(*results[-1].describe(shape, backend.name))
    if as_json:
        machine = {"cpu": cpu_name()}
        if backend.is_gpu:
            machine["gpu"] = backend.name
        print_json({**machine, "shape": {"name": shape, **vars(SHAPES[shape])}, "results": results})


def _bench_model(name: str, precision: str, threads: int | None, isa: str | None, rounds: int, as_json: bool) -> None:
    from moe_plugin.cli.plan import read_any_model
    from moe_plugin.host.tiers import cpu_name
    from moe_plugin.tools.bench.model import bench_model

    result = bench_model(read_any_model(name, None), precision, threads, isa, rounds)
    if as_json:
        print_json({"cpu": cpu_name(), **vars(result)})
    else:
        _print(*result.describe(cpu_name()))


def _print(heading: str, rows: list[dict[str, str]], closing: str) -> None:
    table = Table(*(Column(name, justify="right") for name in rows[0]), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row.values())
    print(heading)
    Console().print(table)
    print(f"{closing}\n")
