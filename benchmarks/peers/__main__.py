import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from moe_plugin.cli.output import reporting_errors
from moe_plugin.host.cores import default_threads
from moe_plugin.host.tiers import candidate_tiers, cpu_name
from moe_plugin.util.checks import check_choice
from peers import dense, kt, report
from peers.contender import Contender, Layer
from peers.freetoken import FreeToken
from peers.ggml import Ggml, IkGgml
from peers.plugin import Plugin
from peers.race import OURS, Result, race
from peers.workload import FORMATS, IK_FORMATS, SHAPES, Workload, installed

Library = Annotated[Path | None, typer.Option(exists=True, dir_okay=False, resolve_path=True)]


def main(
    formats: Annotated[list[str] | None, typer.Option("--format", help="Repeatable. By default, all.")] = None,
    shapes: Annotated[list[str] | None, typer.Option("--shape", help="Repeatable. By default, experts.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable. By default, 1, 4, 8, 64, 512.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 11,
    threads: Annotated[int | None, typer.Option(min=1)] = None,
    isa: Annotated[str | None, typer.Option(help="moe-plugin's tier.")] = None,
    ggml: Library = None,
    ik_ggml: Library = None,
    save: Annotated[Path | None, typer.Option(help="Where to write every result, as JSON.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Where to draw the first shape's results, as SVG.")] = None,
) -> None:
    """Time one layer in moe-plugin and its peers.

    --ggml replaces the libggml-cpu.so that was built for this CPU. --ik-ggml adds the libggml.so of ik_llama.cpp,
    and lets --format name its types q6_0 and iq1_kt to iq4_kt.
    --shape dense times one dense product of a GGUF type, beside llama.cpp and ik_llama.cpp alone.
    """
    with reporting_errors(as_json=False):
        candidate_tiers(isa)
        if ik_ggml:
            IkGgml.require(ik_ggml)
        for name in formats or ():
            check_choice("--format", name, FORMATS + IK_FORMATS if ik_ggml else FORMATS)
        for name in shapes or ():
            check_choice("--shape", name, SHAPES | dense.SHAPES)
    sizes, count = tokens or [1, 4, 8, 64, 512], threads or default_threads()
    torch.set_num_threads(1)  # OpenMP's threads would not survive the forks

    ggml = ggml or installed("build/bin/libggml-cpu.so")

    def entries(workload: Workload) -> Iterator[tuple[str, Callable[[], Layer]]]:
        if isinstance(workload, dense.DenseWorkload):
            yield OURS, partial(dense.DensePlugin, workload, count, isa)
            for repack in (False, True):
                yield "llama.cpp", partial(dense.DenseGgml, workload, count, ggml, repack)
                if ik_ggml:
                    yield "ik_llama.cpp", partial(dense.DenseIkGgml, workload, count, ik_ggml, repack)
            return
        yield OURS, partial(Plugin, workload, count, "fast", isa)
        if workload.format == "int4":
            yield f"{OURS} precise", partial(Plugin, workload, count, "precise", isa)
        for repack in (False, True):
            if workload.format not in IK_FORMATS:
                yield "llama.cpp", partial(Ggml, workload, count, ggml, repack)
            if ik_ggml:
                yield "ik_llama.cpp", partial(IkGgml, workload, count, ik_ggml, repack)
        for name in kt.CLASSES.get(workload.format, ()):
            yield "kt-kernel", partial(kt.KtKernel, workload, count, name, max(sizes))
        yield "FreeToken", partial(FreeToken, workload, count, max(sizes))

    print(f"{count} threads of {cpu_name()}\n{report.HEADING}")
    results: list[Result] = []
    for shape in shapes or SHAPES:
        is_dense = shape in dense.SHAPES
        for format in formats or (dense.FORMATS if is_dense else FORMATS):
            if is_dense and format in IK_FORMATS:
                continue
            workload = dense.DenseWorkload(format, dense.SHAPES[shape]) if is_dense else Workload(format, SHAPES[shape])
            with contextlib.ExitStack() as stack:
                contenders = [
                    stack.enter_context(contextlib.closing(Contender(*entry, workload))) for entry in entries(workload)
                ]
                for result in race([each for each in contenders if each.kernel], workload, shape, sizes, rounds):
                    results.append(result)
                    print(report.line(result), flush=True)
            if save:
                save.write_text(json.dumps(list(map(dataclasses.asdict, results))))
    print(f"\n{report.table(results)}")
    if chart:
        report.draw(results, chart)


typer.run(main)
