"""Qwen3.8. It is converted as Qwen3.5 is, and adds hyper-connections, sparse attention and a table of n-grams."""

from collections.abc import Iterator
from typing import ClassVar

import torch

from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.families.base import IN_A_WRAPPER, Names, Tensors, linear, two_matrices, within
from moe_plugin.checkpoint.gguf.families.qwen3_5 import Qwen35

_USUAL_STREAMS = 4
_USUAL_SHARDS = 512
# The integers that hash an n-gram, with their keys in the metadata. A tensor would have rounded them.
_HASH = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}


class Qwen38(Qwen35):
    architectures = ("qwen4exp",)
    names: ClassVar = {"qwen4_exp": IN_A_WRAPPER, "qwen4_exp_text": Names()}

    def tensors(self, file: Reader, layers: int) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().tensors(file, layers)
        numbers = self.config.get("ple_layer_ids") or ()  # which count from 1
        if len(numbers) > 1 or self.config.get("ple_embedding_dtype") not in (None, "bfloat16"):
            raise ValueError("a file has one table of n-grams, which is served in 16 bits")
        for number in numbers:
            module = f"{self._names.body}.layers.{number - 1}.ple"
            yield from within(module, self._ngram_layer(file.block(number - 1))).items()
            shards = file.in_shards("per_layer_token_embd.weight", self.config.get("split_ngram_parts", _USUAL_SHARDS))
            for index, shard in enumerate(shards):
                yield f"{module}.ple_embedding.ngram_embedding.shard_{index}.weight", shard

    def around_the_blocks(self, block: Reader) -> Tensors:
        tensors: Tensors = {}
        for name, in_file in (("attn_hyper_connection", "hc_attn"), ("mlp_hyper_connection", "hc_ffn")):
            apart = (f"{in_file}_down", f"{in_file}_inject")
            streams = self.config.get("hc_count", _USUAL_STREAMS)
            down, inject = two_matrices(block, f"{in_file}_down_inject", apart, streams)
            tensors |= within(name, self._mixer(block, in_file, down) | {"block_inject_weight.weight": inject})
        return tensors

    def full_attention(self, block: Reader) -> Tensors:
        projection = torch.cat([block.take("indexer.q_proj.weight"), block.take("indexer.k_proj.weight")])
        indexer = self.norms(block, q_layernorm="indexer.q_norm", k_layernorm="indexer.k_norm")
        return super().full_attention(block) | within("indexer", indexer | {"index_qk_proj.weight": projection})

    def ending(self, file: Reader) -> Tensors:
        return self._last_mixer(file, "output_hc")

    def around_the_mtp_layers(self, block: Reader) -> Tensors:
        of_embedding, of_hidden = block.take("nextn.eh_proj.weight").chunk(2, dim=1)
        projections = {"fc_embedding.weight": of_embedding, "fc_hidden.weight": of_hidden}
        return projections | self._last_mixer(block, "nextn.hc_head")

    def _last_mixer(self, block: Reader, in_file: str) -> Tensors:
        """Return what joins the streams for the head."""
        return within("hyper_connection_mixer", self._mixer(block, in_file, block.take(f"{in_file}_down.weight")))

    def _mixer(self, block: Reader, in_file: str, down: torch.Tensor) -> Tensors:
        return {
            **self.norms(block, hc_norm=f"{in_file}_norm"),
            "input_mix_weight_down.weight": down,
            **linear(block, "input_mix_weight_up", f"{in_file}_up"),
        }

    def _ngram_layer(self, block: Reader) -> Tensors:
        """Return the tensors of a layer's n-gram module, except for its table."""
        return {
            **{f"ple_embedding.{name}": block.integers(f"ple.{key}") for name, key in _HASH.items()},
            **linear(block, "key_proj", "ple_key"),
            **linear(block, "value_proj", "ple_value"),
            **self.norms(block, norm_key="ple_norm_key", norm_query="ple_norm_query", norm_conv="ple_norm_conv"),
            "conv1d.weight": block.values("ple_conv1d.weight")[:, None],
        }
