"""The check that an engine still has the private names that its adapter uses, with the same parameters."""

import dis
import importlib
import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from moe_plugin.engines import releases
from moe_plugin.engines.base import Engine
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log


class PrivateNames:
    """`table` gives each name's module, and the members that are used. Those may be ones that a method sets.

    A member such as `load(path,device)` must take those parameters first, and need no others unless `...` follows.
    With no name before the brackets, that is said of the function itself. `previous` gives what the previous release
    has instead: a full name in place of a name, or another member in place of a member.
    """

    def __init__(self, engine: Engine, table: Mapping[str, tuple[str, str]], previous: Mapping[str, str]) -> None:
        self._engine, self._table, self._previous = engine, table, previous
        self._found: dict[str, Any] = {}

    def __call__(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def path(self, name: str) -> str:
        """Return its full name in the current release. Nothing is imported."""
        return f"{self._table[name][0]}.{name}"

    def member(self, owner: Any, name: str) -> Any:
        """Reads one that has been renamed."""
        return getattr(owner, self._spelling(owner, name))

    def check(self, name: str | None = None, members: str | None = None) -> None:
        """Checks the whole table, or one name, or only some of that name's members."""
        owners = {each: self(each) for each in ([name] if name else self._table)}
        wanted = [(each, entry.partition("(")[0]) for each in owners for entry in self._entries(each, members)]
        if missing := [
            f"{each}.{member}"
            for each, member in wanted
            if member and not _has(owners[each], self._spelling(owners[each], member))
        ]:
            raise self.lacking(missing)

    def check_signatures(self) -> None:
        entries = [(name, entry) for name in self._table for entry in self._entries(name) if "(" in entry]
        if changed := [name + "." * (each[0] != "(") + each for name, each in entries if not _takes(self(name), each)]:
            raise self.lacking(changed)

    def check_release(self) -> None:
        """Any release that passes is tried. Those that are tested may keep other plugins' wrappers, however spelt."""
        self.check()
        if not releases.is_tested(engine := self._engine, version := metadata.version(engine.distribution)):
            self.check_signatures()
            log.warning(
                "%s %s is tried, since it has every name and signature that the plugin uses, but only %s and %s were "
                "tested. `moe-plugin doctor` gives it a trial. If that fails, install %s.",
                *(engine.title, version, *releases.tested(engine), engine.requirement),
            )

    def _entries(self, name: str, members: str | None = None) -> list[str]:
        return (members or self._table[name][1]).split()

    def _spelling(self, owner: Any, member: str) -> str:
        return self._previous[member] if member in self._previous and not _has(owner, member) else member

    def _find(self, name: str) -> Any:
        current = self.path(name)
        for path in filter(None, (current, self._previous.get(name))):
            module, _, last = path.rpartition(".")
            try:
                return getattr(importlib.import_module(module), last, None) or importlib.import_module(path)
            except ImportError as error:
                cause = error
        raise self.lacking([current]) from cause

    def lacking(self, names: list[str]) -> PluginError:
        """Return the error for an engine that lacks these."""
        engine = self._engine
        return PluginError(
            f"moe-plugin cannot attach to {engine.title} {metadata.version(engine.distribution)}, which lacks "
            f"{', '.join(names)}. Install {engine.requirement}, or drop --moe-placement."
        )


def _takes(owner: Any, entry: str) -> bool:
    member, _, parameters = entry.removesuffix(")").partition("(")
    wanted = [name for name in parameters.split(",") if name not in ("", "...")]
    every = list(inspect.signature(getattr(owner, member) if member else owner).parameters.values())
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    has_others = len(every) > len(named)
    if member and inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, member)):
        named = named[1:]  # the instance
    if has_others and not named:  # a wrapper, which hides them
        return True
    needs_others = any(each.default is each.empty for each in named[len(wanted) :])
    return [each.name for each in named[: len(wanted)]] == wanted and (parameters.endswith("...") or not needs_others)


def _has(owner: Any, member: str) -> bool:
    if hasattr(owner, member) or member in getattr(owner, "__annotations__", ()):
        return True
    values = (value for each in getattr(owner, "__mro__", ()) for value in vars(each).values())
    methods = (inspect.unwrap(value) for value in values if inspect.isfunction(value))
    steps = (step for each in methods if inspect.isfunction(each) for step in dis.get_instructions(each))
    return any(step.opname == "STORE_ATTR" and step.argval == member for step in steps)
