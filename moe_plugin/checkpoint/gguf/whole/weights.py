"""A GGUF file's dense weights, under the names and in the arrangement that the original checkpoint has."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families import FAMILIES
from moe_plugin.checkpoint.gguf.file import BLOCK, EXPERTS, GgufError, GgufIndex
from moe_plugin.checkpoint.gguf.whole.metadata import language_config, layer_count

# Factors that an engine derives from the config, and scales for rounding that the plugin does not do.
_NOT_NEEDED = re.compile(r"rope_freqs\.weight|.*\.(input|k|v)_scale")


def is_whole(file: GgufIndex, config: Mapping[str, Any]) -> bool:
    """Return whether a file has dense weights, and the model is of a family for which they can be served."""
    is_known = any(config.get("model_type") in family.names for family in FAMILIES)
    is_written_as_known = any(file.architecture in family.architectures for family in FAMILIES)
    return is_known and is_written_as_known and "token_embd.weight" in file.tensors


class DenseWeights:
    """The weights of a file that `is_whole`, but for its routed experts. `config` is the original's."""

    def __init__(self, file: GgufIndex, config: Mapping[str, Any]) -> None:
        self._file = file
        self._config = language_config(config)
        model_type = config["model_type"]
        family = next(family for family in FAMILIES if model_type in family.names)
        if file.architecture not in family.architectures:
            raise file.error(f"holds {file.description}, and the model is a {model_type}.")
        self._family = family(model_type, self._config)

    @property
    def is_tied(self) -> bool:
        """Whether the head is the embedding."""
        return "output.weight" not in self._file.tensors

    @property
    def digest(self) -> str:
        """A name for the types and shapes of the file's tensors, which decide how a model's layers are built."""
        kinds = sorted((name, tensor.type_name, tensor.shape) for name, tensor in self._file.tensors.items())
        return hashlib.sha256(repr(kinds).encode()).hexdigest()[:16]

    def outline(self) -> dict[str, torch.Tensor]:
        """Return the tensors with no values, from the headers. Raise if one is lacking, or if one is left over."""
        reader = Reader(self._file, reads_data=False)
        layers = layer_count(self._config)
        tensors = self._gathered(self._family.tensors(reader, layers))
        for name in self._file.tensors:
            block = BLOCK.fullmatch(name)
            is_draft = block and int(block[1]) >= layers
            if not (name in reader.claimed or is_draft or EXPERTS.fullmatch(name) or _NOT_NEEDED.fullmatch(name)):
                raise self._file.error(f"has {name}, for which the model has no place.")
        return tensors

    def _gathered(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Return a family's tensors by name. Raise GgufError if the file's do not fit the config."""
        try:
            return dict(tensors)
        except GgufError:
            raise
        except (ValueError, LookupError, TypeError, RuntimeError) as error:  # torch's, for sizes that do not agree
            raise self._file.error(f"does not fit the model's config ({error}).") from error

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in self._family.tensors(Reader(self._file, reads_data=True), layer_count(self._config)):
            yield name, _in_original_dtype(tensor)

    def why_no_draft(self) -> str | None:
        """Return why a draft cannot take the model's MTP layers from the file, or None if it can."""
        blocks = self._file.mtp_blocks
        if not blocks:
            return "has no MTP layer."
        if not self._family.has_mtp:
            return "has MTP layers of a family whose drafts the plugin cannot read."
        try:
            self._gathered(self._family.draft_tensors(Reader(self._file, reads_data=False), blocks))
            self._file.check_experts(blocks.__contains__)
        except GgufError as error:
            return error.problem
        return None

    def of_the_draft(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield what a draft loads, but for its routed experts. `why_no_draft` must have found no reason."""
        reader = Reader(self._file, reads_data=True)
        for name, tensor in self._family.draft_tensors(reader, self._file.mtp_blocks):
            yield name, _in_original_dtype(tensor)


def _in_original_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Return an fp32 tensor as bf16 if that loses nothing. The converter widens some, and engines warn of those."""
    if isinstance(tensor, FileMatrix) or tensor.dtype != torch.float32:
        return tensor
    narrow = tensor.bfloat16()
    return narrow if narrow.float().equal(tensor) else tensor
