"""Results as lines, as a Markdown table and as a chart."""

from pathlib import Path

from peers.race import OURS, Result

HEADING = (
    f"{'shape':14}{'format':8}{'tokens':>6}  {'':52}{'ms':>9}{'GB/s':>6}{'Gop/s':>6}{'ratio':>7}{'error':>7} rounds"
)
_COLOURS = {
    OURS: "#d1495b",
    "ik_llama.cpp": "#00798c",
    "llama.cpp": "#8fb8c4",
    "kt-kernel": "#edae49",
    "FreeToken": "#8d96a3",
}


def line(result: Result) -> str:
    label = f"{result.shape:14}{result.format:8}{result.tokens:6}  {f'{result.name} ({result.kernel})':52}"
    speed = f"{result.ms:9.2f}{result.gb_per_s:6.1f}{result.gop_per_s:6.0f}{result.ratio:7.2f}"
    return f"{label}{speed}{result.error:7.2%}{result.rounds:7}"


def _fastest_peer(results: list[Result]) -> Result | None:
    peers = [result for result in results if not result.name.startswith(OURS)]
    return min(peers, key=lambda result: result.ratio, default=None)


def _select(results: list[Result], **wanted: object) -> list[Result]:
    return [result for result in results if all(getattr(result, key) == value for key, value in wanted.items())]


def table(results: list[Result]) -> str:
    """How many times as fast as the fastest peer moe-plugin is, and its error beside that peer's at the most tokens."""
    sizes = sorted({result.tokens for result in results})
    rows = [["shape", "format", *map(str, sizes), "fastest peers", "our error", "theirs"], ["---"] * (len(sizes) + 5)]
    for shape, format in dict.fromkeys((result.shape, result.format) for result in results):
        cells = [_select(results, shape=shape, format=format, tokens=tokens) for tokens in sizes]
        if len(peers := [peer for cell in cells if (peer := _fastest_peer(cell))]) == len(cells):
            names = ", ".join(dict.fromkeys(peer.name for peer in peers))
            errors = (f"{result.error:.1%}" for result in (cells[-1][0], peers[-1]))
            rows.append([shape, f"`{format}`", *(f"{peer.ratio:.2f}" for peer in peers), names, *errors])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw(results: list[Result], path: Path) -> None:
    """Each project's best variant, at the fewest and the most tokens."""
    from matplotlib import pyplot

    results = _select(results, shape=results[0].shape)
    formats, sizes = list(dict.fromkeys(result.format for result in results)), [result.tokens for result in results]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": OURS, "font.family": "sans-serif"})
    figure, panels = pyplot.subplots(2, figsize=(9, 6), layout="constrained")
    for panel, tokens, field, unit in zip(
        panels, (min(sizes), max(sizes)), ("gb_per_s", "gop_per_s"), ("GB/s", "Gop/s"), strict=True
    ):
        for offset, (name, colour) in enumerate(_COLOURS.items()):
            cells = (_select(results, format=format, tokens=tokens, name=name) for format in formats)
            heights = [max((getattr(result, field) for result in cell), default=0) for cell in cells]
            panel.bar(
                [index + 0.17 * (offset - 2) for index in range(len(formats))], heights, 0.17, color=colour, label=name
            )
        panel.set_xticks(range(len(formats)), formats)
        panel.set_ylabel(f"{unit} at {tokens} token{'s' * (tokens > 1)}")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(_COLOURS), frameon=False
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
