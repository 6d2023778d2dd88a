"""The original's tokenizer, checked against a GGUF file's vocabulary and given the file's chat template.

transformers could build a tokenizer from the file. But for several families it would split text in another way than
the model was trained with, and not say so.
"""

import hashlib
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from moe_plugin.checkpoint.gguf.file import GgufIndex
from moe_plugin.checkpoint.gguf.header import Strings
from moe_plugin.checkpoint.weight_files import read_object
from moe_plugin.jit.cache import CACHE_VARIABLE, cache_root
from moe_plugin.util.errors import PluginError

# What a repository has beside its weights. Some tokenizers and image processors come with code of their own.
PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
NOT_NEEDED = ("*.index.json", "*/*")

_TEMPLATE = "chat_template.jinja"
_GENERATION = "generation_config.json"
_STOP_KEYS = ("eos", "eot", "eom")
_FILLER = re.compile(r"\[PAD\d+\]")  # what the converter calls an id that has no token


def check_vocabulary(file: GgufIndex, folder: Path) -> None:
    """Raise unless each of the file's tokens has the same id in the tokenizer of this folder.

    A chat model often has tokens that its parent lacks. Without a tokenizer.json, only the special ones are known.
    """
    tokens = file.field("tokenizer.ggml.tokens")
    if not isinstance(tokens, Strings):
        return
    ordinary, special = _tokens_in(folder)
    known = ordinary | special
    for number, token in enumerate(tokens):
        if _FILLER.fullmatch(token) or not (ordinary or number in special):
            continue
        if number not in known or _spaced(known[number]) != _spaced(token):
            theirs = repr(known[number]) if number in known else "none"
            raise file.error(f"has {token!r} for token {number}, and the model's tokenizer has {theirs}.")


def stop_tokens(file: GgufIndex, folder: Path) -> list[int]:
    """Return the ids that end an answer by the original's configs, and then those that do by the file."""
    stated = [read_object(folder / name).get("eos_token_id") for name in (_GENERATION, "config.json")]
    stated += [file.field(f"tokenizer.ggml.{key}_token_id") for key in _STOP_KEYS]
    ids = [number for value in stated for number in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(number for number in ids if type(number) is int))


def adapted(file: GgufIndex, folder: Path) -> Path:
    """Return a copy of the original's small files, in the plugin's cache, with the file's template and stop tokens."""
    paths = {path for pattern in PATTERNS for path in folder.glob(pattern) if not path.match(NOT_NEEDED[0])}
    contents = {path.name: path.read_bytes() for path in paths}
    generation = read_object(folder / _GENERATION) | {"eos_token_id": stop_tokens(file, folder) or None}
    contents[_GENERATION] = json.dumps(generation).encode()
    template = file.field("tokenizer.chat_template")
    if isinstance(template, str):  # transformers prefers this file to a template in the tokenizer's config
        contents[_TEMPLATE] = template.encode()
        contents.pop("chat_template.json", None)
    return _cached_folder(contents)


def _cached_folder(contents: dict[str, bytes]) -> Path:
    """Return a folder that has these files. It is named by them, so servers that start together may both make it."""
    digests = sorted((name, hashlib.sha256(data).hexdigest()) for name, data in contents.items())
    target = cache_root() / "tokenizers" / hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
    try:
        for name, data in contents.items():
            if not (target / name).is_file():
                target.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                    Path(scratch, name).write_bytes(data)
                    shutil.move(Path(scratch, name), target / name)
    except OSError as error:
        raise PluginError(
            f"moe-plugin: cannot write the tokenizer to {target.parent} ({error.strerror}). Set {CACHE_VARIABLE} to a "
            "writable folder, or serve the original model with --moe-gguf FILE."
        ) from error
    return target


def _tokens_in(folder: Path) -> tuple[dict[int, str], dict[int, str]]:
    """Return a tokenizer's ordinary tokens and its special ones, by id."""
    values: dict[str, Any] = read_object(folder / "tokenizer.json")
    vocabulary = values.get("model", {}).get("vocab")
    ordinary = {number: token for token, number in vocabulary.items()} if isinstance(vocabulary, dict) else {}
    special = {token["id"]: token["content"] for token in values.get("added_tokens", ())}
    decoder = read_object(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    return ordinary, special | {int(number): token["content"] for number, token in decoder.items()}


def _spaced(token: str) -> str:
    """Return a token with spaces for SentencePiece's marks. The converter changes them in some tokens."""
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")
