from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from moe_plugin.bench import SHAPES, Bench, Result
from moe_plugin.checks import check_choice
from moe_plugin.cli.output import DeviceOption, JsonOption, chosen_formats, print_json, reporting_errors
from moe_plugin.device import bench as on_device
from moe_plugin.device.opening import open_device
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
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
) -> None:
    """Time one layer of experts, beside the device's memory bandwidth, and the CPU's multiply-add peak or torch."""
    results: list[Result | on_device.Result] = []
    with reporting_errors(as_json):
        check_choice("--shape", shape, SHAPES)
        gpu = open_device("--device", device)
        for format in chosen_formats(formats or ["int4"], gpu.runs if gpu else None):
            options = (format, SHAPES[shape], precision, threads, isa)
            result = (on_device.GpuBench(gpu, *options) if gpu else Bench(*options)).run(
                tokens or [1, 8, 64, 512], rounds
            )
            results.append(result)
            if not as_json:
                _print(shape, result) if isinstance(result, Result) else _print_gpu(
                    shape, gpu.name if gpu else device, result
                )
    if as_json:
        machine = {"cpu": cpu_name(), **({"gpu": gpu.name} if gpu else {})}
        print_json({**machine, "shape": {"name": shape, **vars(SHAPES[shape])}, "results": results})


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("tokens", "ms", "GB/s", *headings):
        table.add_column(heading, justify="right")
    return table


def _print_gpu(shape: str, name: str, result: on_device.Result) -> None:
    table = _table("of copy", "Gop/s", *(("torch bf16, ms", "speed-up") if result.timings[0].torch_ms else ()))
    for row in result.timings:
        ours = (f"{row.ms:.4f}", f"{row.gb_per_s:.1f}", f"{row.share_of_copy:.0%}", f"{row.gop_per_s:.0f}")
        table.add_row(str(row.tokens), *ours, *((f"{row.torch_ms:.4f}", f"{row.speed_up:.2f}") if row.torch_ms else ()))
    print(f"{result.kernel}, {shape}, {name}\nlimit: copy {result.copy_gb_per_s:.1f} GB/s, read and written")
    Console().print(table)
    print(f"error {result.error:.2%}; a hand-off to the CPU adds {result.hand_off_us:.1f} µs to a layer\n")


def _print(shape: str, result: Result) -> None:
    table = _table("of read", "Gop/s", f"of {result.peak} peak")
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
