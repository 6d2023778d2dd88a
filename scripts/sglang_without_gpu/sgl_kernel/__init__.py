"""SGLang imports names from its GPU kernel library even where it never calls them. Calling one of these is an error."""

from collections.abc import Callable
from typing import NoReturn


def __getattr__(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"sgl_kernel.{name} needs a GPU, so this model or option cannot run on this machine")

    if name.startswith("_"):
        raise AttributeError(name)
    return refuse
