"""Finds the model that a GGUF file was made from, and decides whether all the weights can come from the file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from moe_plugin.checkpoint.gguf.file import GgufError, GgufIndex
from moe_plugin.checkpoint.gguf.hub import REPOSITORY
from moe_plugin.checkpoint.gguf.whole import metadata, tokenizer
from moe_plugin.checkpoint.gguf.whole.weights import DenseWeights, is_whole
from moe_plugin.checkpoint.hub.file import HubError, asking_the_hub
from moe_plugin.checkpoint.weight_files import MODELOPT_CONFIG
from moe_plugin.model.model import read_json

_ON_HUB = re.compile(rf"(?:https?://(?:huggingface|hf)\.co/)?({REPOSITORY})/?")
_SOURCE_KEYS = ("general.source.huggingface.repository", "general.source.repo_url", "general.source.url")


@dataclass(frozen=True)
class Original:
    """The config and the tokenizer of a model, on this machine."""

    name: str
    folder: Path
    config: Mapping[str, Any]

    @classmethod
    def fetch(cls, name: str, revision: str | None = None) -> "Original":
        """Return the small files of a folder or of a model on Hugging Face. Raise ValueError if they cannot be had."""
        folder = Path(name)
        if not folder.is_dir():
            patterns: Any = {"allow_patterns": tokenizer.PATTERNS, "ignore_patterns": tokenizer.NOT_NEEDED}
            try:
                with asking_the_hub():
                    folder = Path(str(hub.snapshot_download(name, revision=revision, **patterns)))
            except HubError as error:
                raise ValueError(f"{name} {error}") from None
        return cls(name, folder, read_json(folder / "config.json"))

    def dense_weights_in(self, file: GgufIndex) -> DenseWeights | None:
        """Return the file's dense weights, or None if it has none or the family is unknown.

        Raise GgufError if the file does not fit this config and tokenizer.
        """
        if not is_whole(file, self.config):
            return None
        weights = DenseWeights(file, self.config)
        metadata.check(file, self.config)
        tokenizer.check_vocabulary(file, self.folder)
        weights.outline()
        return weights


class NotWholeError(Exception):
    """A file has dense weights, but the model's own must be served. The text says why."""


def dense_weights_beside(file: GgufIndex, model: str, revision: str | None = None) -> DenseWeights | None:
    """Return the dense weights of a file that is given beside a model, or None if it has none.

    After a NotWholeError the model's own are served, once they have been found to agree with the file's.
    """
    if "token_embd.weight" not in file.tensors:
        return None
    try:
        original = Original.fetch(model, revision)
        weights = original.dense_weights_in(file)
    except GgufError as error:
        raise NotWholeError(f"the GGUF file {error.problem}") from None
    except ValueError as error:  # an engine may find the model elsewhere, or will say why not
        raise NotWholeError(str(error)) from None
    if not weights:
        raise NotWholeError(f"the plugin cannot read those of {file.description} from a GGUF file.")
    if (original.folder / MODELOPT_CONFIG).is_file():
        raise NotWholeError(f"an engine would apply its {MODELOPT_CONFIG} to the GGUF file's.")
    return weights


def find_original(file: GgufIndex) -> tuple[Original, str]:
    """Return the first model that the file names and that fits it, with a note on how it was chosen."""
    problems = []
    for name, note in origins(file).items():
        try:
            original = Original.fetch(name)
            original.dense_weights_in(file)
        except GgufError as error:
            problems.append(f"It names {name}, but {error.problem}")
        except ValueError as error:
            problems.append(f"It names {name}, but {error}")
        else:
            return original, note
    raise file.error(
        "needs the config and the tokenizer of the model that it was made from. "
        f"{' '.join(problems) or 'Its metadata does not name that model.'} "
        "Serve that model by its name or its folder, and give the file with --moe-gguf."
    )


def origins(file: GgufIndex) -> dict[str, str]:
    """Return the models that the file may have been made from, the likeliest first, each with a note for the user.

    llama.cpp copies `base_model` from the card of the model that it converts, where it means that model's parent.
    Some quantizers overwrite it with the model itself. The file's own name tells the two apart.
    """

    def repository(key: str) -> str | None:
        match = _ON_HUB.fullmatch(str(file.field(key)))
        return match[1] if match else None

    def letters(text: str) -> str:
        return re.sub(r"[^a-z0-9]", "", text.lower())

    sure = "The file's metadata names {} as its base model."
    source = next(filter(None, map(repository, _SOURCE_KEYS)), None)
    if source:
        return {source: sure.format(source)}
    base = repository("general.base_model.0.repo_url")
    if not base:
        return {}
    owner, _, title = base.partition("/")
    general_name = str(file.field("general.name", ""))
    if letters(general_name) in ("", letters(title), letters(base)):
        return {base: sure.format(base)}
    sibling = f"{owner}/{'-'.join(general_name.split())}"
    if title.islower():  # the converter capitalizes the words of a name
        sibling = sibling.lower()
    differs = f"The file calls itself {general_name!r}, and names {base} as its base model"
    notes = {}
    if re.fullmatch(REPOSITORY, sibling):
        notes[sibling] = f"{differs}. So it is taken to be made from {sibling}; if it is not, name the model too."
    notes[base] = f"{differs}. If it is a fine-tune of that, name the fine-tune too."
    return notes
