import re
import time
from typing import Annotated

import torch
import typer

from moe_plugin.checks import check_choice
from moe_plugin.cli.output import JsonOption, chosen_formats, print_json, reporting_errors
from moe_plugin.cuda import libraries as cuda_libraries
from moe_plugin.cuda.gpu import open_gpu
from moe_plugin.machine.tiers import TIERS
from moe_plugin.native import cache, libraries, toolchain
from moe_plugin.vulkan import libraries as vulkan_libraries


def build(
    formats: Annotated[list[str] | None, typer.Option("--format", help="Repeatable. By default, all.")] = None,
    isa: Annotated[list[str] | None, typer.Option(help="Repeatable. By default, all for this architecture.")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or vulkan. A GPU needs the CPU's too.")] = "cpu",
    arch: Annotated[
        list[str] | None, typer.Option(help="For cuda, such as 80 or 120. Repeatable. By default, this machine's GPUs.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile kernels ahead of time, such as for a container image. This machine need not be able to run them."""
    start = time.perf_counter()
    with reporting_errors(as_json):
        check_choice("--device", device, ["cpu", "cuda", "vulkan"])
        if (isa and device != "cpu") or (arch and device != "cuda"):
            raise ValueError("--isa goes with --device cpu, and --arch with --device cuda; run the command for each")
        chosen = chosen_formats(formats or ["all"], vulkan_libraries.has_shader if device == "vulkan" else None)
        codecs = [codec for format in chosen for codec in format.codecs]
        wanted = vulkan_libraries.needed_for(codecs) if device == "vulkan" else []
        for architecture in _architectures(arch) if device == "cuda" else ():
            wanted += cuda_libraries.needed_for(architecture, codecs)
        for name in _tiers(isa) if device == "cpu" else ():
            wanted += libraries.needed_for(TIERS[name], codecs)
        toolchain.check_torch()
        paths = cache.provide(list(dict.fromkeys(wanted)))
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"cache": str(cache.cache_root()), "libraries": list(map(str, paths)), "seconds": seconds})
    else:
        print(f"{len(paths)} libraries are ready in {cache.cache_root()} ({seconds:.1f} s)")


def _tiers(names: list[str] | None) -> list[str]:
    buildable = [name for name, tier in TIERS.items() if tier.builds_here]
    for name in names or ():
        check_choice("--isa", name, buildable)
    return names or buildable


def _architectures(names: list[str] | None) -> list[int]:
    if not names:
        if not torch.cuda.is_available():
            raise ValueError("--arch: there is no GPU here to go by, so name one, such as --arch 89 for an RTX 4090")
        return [open_gpu(index).architecture for index in range(torch.cuda.device_count())]
    for name in names:
        if not re.fullmatch(r"(sm_?)?[0-9]{1,2}\.?[0-9]", name.lower()):
            raise ValueError(f"--arch: expected a compute capability such as 80, 8.9 or sm_120, got {name!r}")
    return [int(re.sub(r"\D", "", name)) for name in names]
