"""What the families share: a model's outline, and the blocks that many of them have."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch

from moe_plugin.checkpoint.gguf.dense.reader import Reader

Tensors = dict[str, torch.Tensor]  # by their names in the original checkpoint, or within a part of it


class Names(NamedTuple):
    """What the original checkpoint calls the parts outside its layers."""

    body: str = "model"
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    norm: str = "norm"


IN_A_WRAPPER = Names("model.language_model")  # beside a vision encoder


class Family(ABC):
    """Undoes what llama.cpp's converter does to the models of one kind. `config` is their language model's."""

    architectures: ClassVar[tuple[str, ...]]  # as files give them
    names: ClassVar[Mapping[str, Names]]  # by the `model_type` of the whole model
    has_mtp: ClassVar[bool] = False  # whether `mtp_layer` can read this family's MTP layers

    def __init__(self, model_type: str, config: Mapping[str, Any]) -> None:
        self.config = config
        self._names = self.names[model_type]

    def tensors(self, file: Reader, layers: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the original's tensors, but for the routed experts. Only one layer's are read at a time."""
        body = self._names.body
        yield from self._embedding(file).items()
        for index in range(layers):
            yield from within(f"{body}.layers.{index}", self.layer(file.block(index), index)).items()
        yield from within(body, self.ending(file)).items()
        yield from self._head(file).items()

    def draft_tensors(self, file: Reader, blocks: range) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the original's tensors that a draft loads: the embedding, those of these MTP blocks, and the head."""
        yield from self._embedding(file).items()
        for index in blocks:
            yield from self.mtp_layer(file.block(index), index, index - blocks.start).items()
        yield from self._head(file).items()

    def _embedding(self, file: Reader) -> Tensors:
        return {f"{self._names.body}.{self._names.embedding}.weight": self.vocabulary(file, "token_embd.weight")}

    def _head(self, file: Reader) -> Tensors:
        """Return the head, or nothing if the engine ties it to the embedding."""
        in_file = "output.weight" if file.has("output.weight") else "token_embd.weight"
        if in_file == "token_embd.weight" and self.config.get("tie_word_embeddings"):
            return {}
        return {f"{self._names.head}.weight": self.vocabulary(file, in_file)}

    @abstractmethod
    def layer(self, block: Reader, index: int) -> Tensors:
        """Return a layer's tensors, by their names within it."""

    def ending(self, file: Reader) -> Tensors:
        """Return the tensors between the last layer and the head, which are usually one norm's."""
        return {f"{self._names.norm}.weight": self.norm(file, "output_norm")}

    def mtp_layer(self, block: Reader, index: int, number: int) -> Tensors:
        """Return the tensors of the `number`th MTP layer, by their whole names. `index` is that of its block.

        As DeepSeek's do, they follow the model's layers, and may have an embedding and a head of their own.
        """
        tensors = self.layer(block, index) | linear(block, "eh_proj", "nextn.eh_proj")
        tensors |= self.norms(block, enorm="nextn.enorm", hnorm="nextn.hnorm")
        tensors["shared_head.norm.weight"] = self.norm(block, "nextn.shared_head_norm")
        for name, in_file in (("embed_tokens", "nextn.embed_tokens"), ("shared_head.head", "nextn.shared_head_head")):
            if block.has(f"{in_file}.weight"):
                tensors |= linear(block, name, in_file)
        return within(f"{self._names.body}.layers.{index}", tensors)

    def vocabulary(self, file: Reader, name: str) -> torch.Tensor:
        """Return the embedding or the head."""
        return file.take(name)

    def norm(self, block: Reader, name: str) -> torch.Tensor:
        return block.take(f"{name}.weight")

    def norms(self, block: Reader, **in_file: str) -> Tensors:
        """Return the weights of norms. Each keyword is the original's name of one, and its value the file's."""
        return {f"{name}.weight": self.norm(block, stored) for name, stored in in_file.items()}

    def attention(
        self, block: Reader, has_bias: bool = False, has_output_bias: bool = False, is_permuted: bool = False
    ) -> Tensors:
        """Return q, k, v and the output. With `is_permuted`, the converter has reordered q and k as it does Llama's."""
        tensors = linear(block, "o_proj", "attn_output", has_output_bias)
        for suffix in ("weight", "bias") if has_bias else ("weight",):
            q, k, v = self.query_key_value(block, suffix)
            if is_permuted:
                q = _unpermuted(q, self.config["num_attention_heads"])
                k = _unpermuted(k, self.key_heads)
            tensors |= {f"q_proj.{suffix}": q, f"k_proj.{suffix}": k, f"v_proj.{suffix}": v}
        return tensors

    def query_key_value(self, block: Reader, suffix: str) -> list[torch.Tensor]:
        """Return the weights or the biases of q, k and v. The converter's --fuse-qkv joins them."""
        if not block.has(f"attn_qkv.{suffix}"):
            return [block.take(f"attn_{name}.{suffix}") for name in "qkv"]
        fused = block.take(f"attn_qkv.{suffix}")
        key_rows = self.key_rows(block)
        return list(fused.split([len(fused) - 2 * key_rows, key_rows, key_rows]))

    @property
    def key_heads(self) -> int:
        return self.config.get("num_key_value_heads") or self.config["num_attention_heads"]

    def key_rows(self, block: Reader) -> int:
        head_size = self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]
        return self.key_heads * head_size


def within(module: str, tensors: Tensors) -> Tensors:
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}


def linear(block: Reader, name: str, in_file: str, has_bias: bool = False) -> Tensors:
    suffixes = ("weight", "bias") if has_bias else ("weight",)
    return {f"{name}.{suffix}": block.take(f"{in_file}.{suffix}") for suffix in suffixes}


def mlp(block: Reader, ending: str = "", projections: tuple[str, ...] = ("gate", "up", "down")) -> Tensors:
    """Return a dense MLP, or with the ending "_shexp" the shared experts."""
    return {f"{name}_proj.weight": block.take(f"ffn_{name}{ending}.weight") for name in projections}


def two_matrices(block: Reader, joined: str, apart: tuple[str, str], last_rows: int) -> list[torch.Tensor]:
    """Return two matrices that have one input. The converter may have put the second under the first."""
    if not block.has(f"{joined}.weight"):
        return [block.take(f"{name}.weight") for name in apart]
    both = block.take(f"{joined}.weight")
    return list(both.split([len(both) - last_rows, last_rows]))


def has_experts(block: Reader) -> bool:
    return block.has("ffn_down_exps.weight")


def reordered(tensor: torch.Tensor, order: torch.Tensor, dimension: int = 0) -> torch.Tensor:
    """Return a tensor with its rows or columns in that order. One of another size belongs to another model."""
    if tensor.shape[dimension] != len(order):
        raise ValueError(f"a tensor of {list(tensor.shape)} should have {len(order)} entries along axis {dimension}")
    return tensor.index_select(dimension, order.to(tensor.device))


def log_of_decay(stored: torch.Tensor) -> torch.Tensor:
    """Return the `A_log` that the converter has stored as -exp(A_log).

    That has cost it a rounding or two. A number that is as close as that to one of bf16 was that one.
    """
    values = (-stored.double()).log().flatten()
    rounded = values.bfloat16().double()
    was_rounded = (values - rounded).abs() <= 2 * torch.finfo(torch.float32).eps
    return torch.where(was_rounded, rounded, values).float()


def _unpermuted(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """Return rows whose rotary pairs lie half a head apart. In the file they are neighbours."""
    return reordered(tensor, torch.arange(len(tensor), device="cpu").view(heads, -1, 2).mT.flatten())
