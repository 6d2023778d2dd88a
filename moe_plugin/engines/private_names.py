"""The check that an engine still has the private names that its adapter uses."""

import dis
import importlib
import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from moe_plugin.engines.base import Engine
from moe_plugin.util.errors import PluginError


class PrivateNames:
    """`table` gives each name's module, and the members that are used. Those may be ones that a method sets."""

    def __init__(self, engine: Engine, table: Mapping[str, tuple[str, str]]) -> None:
        self._engine, self._table = engine, table
        self._found: dict[str, Any] = {}

    def __call__(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._find(self._table[name][0], name)
        return self._found[name]

    def _find(self, module: str, name: str) -> Any:
        try:
            return getattr(importlib.import_module(module), name, None) or importlib.import_module(f"{module}.{name}")
        except ImportError as error:
            raise self._missing([f"{module}.{name}"]) from error

    def check(self, name: str | None = None, members: str | None = None) -> None:
        """Checks the whole table, or one name, or only some of that name's members."""
        owners = {each: self(each) for each in ([name] if name else self._table)}
        wanted = [(each, member) for each in owners for member in (members or self._table[each][1]).split()]
        if missing := [f"{each}.{member}" for each, member in wanted if not _has(owners[each], member)]:
            raise self._missing(missing)

    def _missing(self, names: list[str]) -> PluginError:
        engine = self._engine
        return PluginError(
            f"moe-plugin cannot attach to {engine.title} {metadata.version(engine.distribution)}, which lacks "
            f"{', '.join(names)}. Install {engine.requirement}, or drop --moe-placement."
        )


def _has(owner: Any, member: str) -> bool:
    if hasattr(owner, member) or member in getattr(owner, "__annotations__", ()):
        return True
    values = (value for each in getattr(owner, "__mro__", ()) for value in vars(each).values())
    methods = (inspect.unwrap(value) for value in values if inspect.isfunction(value))
    steps = (step for each in methods if inspect.isfunction(each) for step in dis.get_instructions(each))
    return any(step.opname == "STORE_ATTR" and step.argval == member for step in steps)
