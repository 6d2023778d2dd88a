"""Finds what --moe-gguf names: a path, or a file on Hugging Face, as in OWNER/REPO:Q4_K_M."""

import contextlib
from pathlib import Path

import huggingface_hub as hub

from moe_plugin.checkpoint.gguf import names as gguf_names
from moe_plugin.checkpoint.gguf.file import GgufError, GgufFile, GgufIndex
from moe_plugin.checkpoint.gguf.header import MAGIC
from moe_plugin.checkpoint.gguf.hub import Choice, HubName
from moe_plugin.checkpoint.hub.file import HubError
from moe_plugin.util.log import log
from moe_plugin.util.paths import absolute_path


def names_gguf(text: str) -> bool:
    """Return whether a model's name is that of a GGUF file. One on this machine needs no suffix, as in Ollama's."""
    name = _on_hub(text)
    if name:
        return bool(name.tag or name.revision) or name.repository.lower().endswith("gguf")
    if _has_suffix(text):
        return True
    with contextlib.suppress(OSError):
        path = absolute_path(text)
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def portable(text: str) -> str:
    """Return a name for the file that means the same in any process.

    Links are not resolved, since in a model cache only they have the parts' names.
    """
    return text if _on_hub(text) else str(absolute_path(text))


def read_index(text: str) -> GgufIndex:
    """Return the headers of the file that a server would take if it started now. Nothing else is downloaded."""
    name = _on_hub(text)
    if not name:
        return GgufFile(Path(text))
    choice = name.remembered() if name.is_pinned else None
    if choice:
        file = name.open(choice)
    else:
        try:
            return name.ask()[1]
        except HubError as error:
            file = name.open(_cached_instead(name, error))
    file.name = text
    return file


def open_file(text: str, refresh: bool = False) -> GgufFile:
    """Return the file, and download it if need be.

    With `refresh`, a cached file is used only if it is current or the hub cannot say.
    """
    name = _on_hub(text)
    return name.open(_provide(name, refresh)) if name else GgufFile(Path(text))


def settle(text: str) -> str:
    """Check the file, download it if need be, and return a name that means this very file to every worker."""
    name = _on_hub(text)
    if name:
        text = str(name.pinned_to(_provide(name, refresh=True)))
    open_file(text)
    return text


def _on_hub(text: str) -> HubName | None:
    """Return the text as a name on Hugging Face, or None if it is a path."""
    name = HubName.parse(text)
    if not name or Path(text).exists() or (not name.tag and _has_suffix(text)):
        return None
    return name


def _has_suffix(text: str) -> bool:
    return text.lower().endswith(".gguf") or bool(gguf_names.whole_of_piece(text))


def _provide(name: HubName, refresh: bool) -> Choice:
    """Return the file that a name means, once the cache has it."""
    remembered = name.remembered()
    if remembered and (name.is_pinned or not refresh):
        return remembered
    try:
        choice, _ = name.ask()
        name.download(choice)
    except HubError as error:
        return _cached_instead(name, error)
    except GgufError:
        if remembered:
            log.warning("the file that was served before is still in the cache, as %s", name.pinned_to(remembered))
        raise
    return choice


def _cached_instead(name: HubName, error: HubError) -> Choice:
    """Return the cached file for a name that the hub has failed to give, or raise if there is none."""
    choice = name.find_in_cache()
    if not choice:
        raise GgufError(str(name), str(error)) from error
    if not hub.is_offline_mode():
        log.warning("using the cached %s, which may be out of date: it %s", name, error)
    return choice
