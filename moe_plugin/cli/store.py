"""`moe-plugin store`, with its commands `list`, `verify` and `prune`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from moe_plugin.cli.output import JsonOption, print_json, reporting_errors
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes
from moe_plugin.util.paths import absolute_path

app = typer.Typer(help="List, check or remove the packed experts that --moe-store keeps.", no_args_is_help=True)

Store = Annotated[Path, typer.Argument(envvar="MOE_PLUGIN_STORE", help="The folder that --moe-store names.")]
Names = Annotated[list[str] | None, typer.Argument(help="Entries, as `list` names them.", metavar="[ENTRY]...")]


@contextlib.contextmanager
def _entries(store: Path, names: list[str] | None, as_json: bool) -> Iterator[list[Path]]:
    """Yield the folders of the named entries, or of all. An error in the `with` block is reported too."""
    from moe_plugin.storage.store import upkeep

    with reporting_errors(as_json):
        try:
            found = {folder.name: folder for folder in upkeep.entries(absolute_path(store))}
            unknown = [name for name in names or () if name not in found]
            if unknown:
                raise ValueError(f"{store} has no entry {unknown[0]!r}. `moe-plugin store list` names them.")
            yield [found[name] for name in dict.fromkeys(names or found)]
        except OSError as error:
            raise PluginError(f"cannot use {error.filename} ({error.strerror}). Check its permissions.") from error


@app.command("list")
def list_entries(store: Store, as_json: JsonOption = False) -> None:
    """Show each entry: its model, its size, and whether a server could use it as it is."""
    from moe_plugin.checkpoint.weight_files import moe_layers
    from moe_plugin.storage.store import upkeep

    with _entries(store, None, as_json) as folders:
        listings = [upkeep.describe(folder, moe_layers) for folder in folders]
    total = sum(listing.bytes for listing in listings)
    if as_json:
        print_json({"entries": listings, "bytes": total})
        return
    for listing in listings:
        use = "in use" if listing.in_use else f"last used {listing.unused_days:.0f} days ago"
        print(f"{listing.name}: {format_bytes(listing.bytes)}, {listing.state}, {use}")
        if listing.model:
            print(f"  {listing.layers} layers in {listing.format} of {listing.model} ({listing.share})")
        if listing.missing_layers:
            print(f"  It lacks {listing.missing_layers}. Keep the checkpoint until a server has packed the rest.")
        elif listing.missing_layers is None:
            print("  Whether it has every layer is known once a server has started from it.")
    print(f"{format_bytes(total)} in all" if listings else f"{store} has no entries")


@app.command()
def verify(store: Store, names: Names = None, as_json: JsonOption = False) -> None:
    """Check every expert, and remove a damaged layer. Exits with 1 if any layer is damaged or missing."""
    from moe_plugin.checkpoint.weight_files import moe_layers
    from moe_plugin.storage.store import upkeep

    verdicts = []
    with _entries(store, names, as_json) as folders:
        for folder in folders:
            verdict = upkeep.verify(folder, moe_layers)
            verdicts.append(verdict)
            if not as_json:
                print(f"{verdict.name}: {format_bytes(verdict.checked_bytes)} is sound", *verdict.problems, sep="\n  ")
    is_sound = not any(verdict.problems for verdict in verdicts)
    if as_json:
        print_json({"ok": is_sound, "entries": verdicts})
    raise typer.Exit(0 if is_sound else 1)


@app.command()
def prune(
    store: Store,
    names: Names = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    stale: Annotated[bool, typer.Option("--stale", help="Also remove the entries that `list` calls stale.")] = False,
    unused_days: Annotated[float | None, typer.Option(min=0, help="Also remove those not used for so long.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the named entries, or else only damaged and unfinished files. Entries in use stay."""
    from moe_plugin.storage.store import upkeep

    def is_unwanted(folder: Path) -> bool:
        if names or everything:
            return True
        listing = upkeep.describe(folder)
        is_unused = unused_days is not None and listing.unused_days >= unused_days
        return is_unused or (stale and listing.state == "stale")

    with _entries(store, names, as_json) as folders:
        pruned = [upkeep.prune(folder, is_unwanted(folder)) for folder in folders]
        is_any_stale = any(upkeep.describe(folder).state == "stale" for folder in folders if folder.is_dir())
    freed = sum(result.freed_bytes for result in pruned)
    if as_json:
        print_json({"entries": pruned, "freed_bytes": freed})
        return
    for result in pruned:
        print(f"{result.name}: {result.outcome}")
    print(f"freed {format_bytes(freed)}")
    if is_any_stale and not (stale or names or everything):
        print("Stale entries were kept, since each may be the only copy of its weights. --stale removes them.")
