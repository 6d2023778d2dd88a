import time
from typing import Annotated

import typer

from moe_plugin.checks import check_choice
from moe_plugin.cli.output import JsonOption, chosen_formats, print_json, reporting_errors
from moe_plugin.machine.tiers import TIERS
from moe_plugin.native import cache, libraries, toolchain


def build(
    formats: Annotated[list[str] | None, typer.Option("--format", help="Repeatable. By default, all.")] = None,
    isa: Annotated[list[str] | None, typer.Option(help="Repeatable. By default, all for this architecture.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile kernels ahead of time, such as for a container image. This CPU need not be able to run them."""
    start = time.perf_counter()
    with reporting_errors(as_json):
        buildable = [name for name, tier in TIERS.items() if tier.builds_here]
        for name in isa or ():
            check_choice("--isa", name, buildable)
        codecs = [codec for format in chosen_formats(formats or ["all"]) for codec in format.codecs]
        wanted = [library for name in isa or buildable for library in libraries.needed_for(TIERS[name], codecs)]
        toolchain.check_torch()
        paths = cache.provide(list(dict.fromkeys(wanted)))
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"cache": str(cache.cache_root()), "libraries": list(map(str, paths)), "seconds": seconds})
    else:
        print(f"{len(paths)} libraries are ready in {cache.cache_root()} ({seconds:.1f} s)")
