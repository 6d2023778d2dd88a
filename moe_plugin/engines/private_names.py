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
    """The private names of an engine that an adapter uses. Calling this with a name imports and returns it.

    `table` gives each name's module, and the members that are used. Those may be ones that a method sets.

    A member such as `load(path,device)` must take those parameters first, and need no others unless `...` follows. With
    no name before the brackets, that is said of the function itself. `previous` gives what the previous release has
    instead: a full name in place of a name, or another member in place of a member.
    """

    def __init__(self, engine: Engine, table: Mapping[str, tuple[str, str]], previous: Mapping[str, str]) -> None:
        self._engine = engine
        self._table = table
        self._previous = previous
        self._found: dict[str, Any] = {}

    def __call__(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def path(self, name: str) -> str:
        """Return a name's full dotted form in the current release. Nothing is imported."""
        return f"{self._table[name][0]}.{name}"

    def member(self, owner: Any, name: str) -> Any:
        """Return an attribute that has been renamed, under whichever name this release has."""
        return getattr(owner, self._spelling(owner, name))

    def check(self, name: str | None = None, members: str | None = None) -> None:
        """Raise PluginError if anything is missing: of the whole table, of one name, or of some of its members."""
        names = [name] if name else list(self._table)
        owners = {owner_name: self(owner_name) for owner_name in names}
        missing = []
        for owner_name, owner in owners.items():
            for entry in self._entries(owner_name, members):
                member = entry.partition("(")[0]
                if member and not _has(owner, self._spelling(owner, member)):
                    missing.append(f"{owner_name}.{member}")
        if missing:
            raise self.lacking(missing)

    def check_signatures(self) -> None:
        """Raise PluginError if a function in the table takes other parameters than are listed."""
        changed = []
        for name in self._table:
            for entry in self._entries(name):
                if "(" in entry and not _takes(self(name), entry):
                    changed.append(f"{name}{entry}" if entry.startswith("(") else f"{name}.{entry}")
        if changed:
            raise self.lacking(changed)

    def check_release(self) -> None:
        """Check the names, and for an untested release the signatures too. Any release that passes is tried.

        A tested release's signatures are not checked, so other plugins may wrap its functions in any way.
        """
        self.check()
        engine = self._engine
        version = metadata.version(engine.distribution)
        if not releases.is_tested(engine, version):
            self.check_signatures()
            log.warning(
                "%s %s is tried, since it has every name and signature that the plugin uses, but only %s and %s were "
                "tested. `moe-plugin doctor` gives it a trial. If that fails, install %s.",
                *(engine.title, version, *releases.tested(engine), engine.requirement),
            )

    def _entries(self, name: str, members: str | None = None) -> list[str]:
        return (members or self._table[name][1]).split()

    def _spelling(self, owner: Any, member: str) -> str:
        """Return the name that a member has in the installed release."""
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
    """Return whether a function has the parameters that an entry such as `load(path,device)` lists."""
    member, _, parameters = entry.removesuffix(")").partition("(")
    wanted = [name for name in parameters.split(",") if name not in ("", "...")]
    function = getattr(owner, member) if member else owner
    every = list(inspect.signature(function).parameters.values())
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = [parameter for parameter in every if parameter.kind not in variadic]
    has_variadic = len(every) > len(named)
    if member and inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, member)):
        named = named[1:]  # the instance
    if has_variadic and not named:  # a wrapper, which hides them
        return True
    starts_as_wanted = [parameter.name for parameter in named[: len(wanted)]] == wanted
    needs_others = any(parameter.default is parameter.empty for parameter in named[len(wanted) :])
    return starts_as_wanted and (parameters.endswith("...") or not needs_others)


def _has(owner: Any, member: str) -> bool:
    """Return whether the owner has or declares this member, or one of its methods assigns an attribute of that name."""
    if hasattr(owner, member) or member in getattr(owner, "__annotations__", ()):
        return True
    values = (value for base in getattr(owner, "__mro__", ()) for value in vars(base).values())
    methods = (inspect.unwrap(value) for value in values if inspect.isfunction(value))
    steps = (step for method in methods if inspect.isfunction(method) for step in dis.get_instructions(method))
    return any(step.opname == "STORE_ATTR" and step.argval == member for step in steps)
