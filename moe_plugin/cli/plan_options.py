"""The options of `moe-plugin plan`. Its work is in `plan`, which is slow to import."""

from typing import Annotated

import typer

from moe_plugin.cli.output import JsonOption, reporting_errors


def plan(
    model: Annotated[str, typer.Argument(help="A folder, a Hugging Face name, a GGUF file or REPO:Q4_K_M.")],
    vram: Annotated[
        str | None, typer.Option(help="Of each GPU, such as 24G or 24G,16G, or 0 for none. By default, what is free.")
    ] = None,
    ram: Annotated[str | None, typer.Option(help="Such as 768GiB. By default, what is available.")] = None,
    context: Annotated[str | None, typer.Option(help="Tokens, such as 8192 or 128k. By default, up to 32k.")] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=4096, help="At once, sharing the context. By default, up to 16.")
    ] = None,
    text_only: Annotated[bool, typer.Option("--text-only", help="Keep no memory for images.")] = False,
    tp: Annotated[int, typer.Option(min=1, max=1024, help="The tensor parallel size.")] = 1,
    pp: Annotated[int, typer.Option(min=1, max=1024, help="The pipeline parallel size.")] = 1,
    engine: Annotated[str | None, typer.Option(help="vllm or sglang. By default, the installed one.")] = None,
    quantize: Annotated[str | None, typer.Option(help="int8 or int4, as --moe-quantize.")] = None,
    gguf: Annotated[str | None, typer.Option(help="MODEL's weights in GGUF, as --moe-gguf.")] = None,
    dense: Annotated[str | None, typer.Option(help="int8, int6 or int4, as --moe-dense, or the engine's fp8.")] = None,
    kv_cache: Annotated[str | None, typer.Option(help="fp8, for a KV cache of half the size.")] = None,
    store: Annotated[str | None, typer.Option(help="A folder for experts on disk, as --moe-store.")] = None,
    draft: Annotated[bool, typer.Option("--draft", help="Speculate with the model's own MTP layers.")] = False,
    recode: Annotated[bool, typer.Option("--recode", help="As --moe-recode on.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what goes where, whether it fits, and the command that serves it. No weights are read."""
    from moe_plugin.cli.plan import read_and_plan, show

    with reporting_errors(as_json):
        made = read_and_plan(
            model,
            vram=vram,
            ram=ram,
            context=context,
            requests=requests,
            text_only=text_only,
            tp=tp,
            pp=pp,
            engine=engine,
            quantize=quantize,
            gguf=gguf,
            dense=dense,
            kv_cache=kv_cache,
            store=store,
            draft=draft,
            recode=recode,
        )
    show(made, as_json)
