"""`moe-plugin build`, which compiles kernels into the cache."""

import time
from typing import Annotated

import typer

from moe_plugin.cli.output import JsonOption, chosen_formats, print_json, reporting_errors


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
    from moe_plugin.backends import registry
    from moe_plugin.core.quantizing import TARGETS
    from moe_plugin.jit import cache, toolchain
    from moe_plugin.util.checks import check_choice

    start = time.perf_counter()
    with reporting_errors(as_json):
        check_choice("--device", device, registry.NAMES)
        backend = registry.backend_class(device)
        targets = {"--isa": isa, "--arch": arch}
        if any(names and option != backend.build_option for option, names in targets.items()):
            raise ValueError("--isa goes with --device cpu, and --arch with --device cuda; run the command for each")
        chosen = chosen_formats(formats or ["all"], backend.runs)
        # `int4` names a target of quantizing too, whose format is another.
        chosen += [TARGETS[format.name] for format in chosen if format.name in TARGETS]
        codecs = [codec for format in chosen for codec in format.codecs]
        codecs += [format.recoded_codec for format in chosen if format.recoded_codec and backend.recodes]
        wanted = backend.libraries_for(isa or arch or [], codecs)
        toolchain.check_torch()
        paths = cache.provide(list(dict.fromkeys(wanted)))
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"cache": str(cache.cache_root()), "libraries": list(map(str, paths)), "seconds": seconds})
    else:
        print(f"{len(paths)} libraries are ready in {cache.cache_root()} ({seconds:.1f} s)")
