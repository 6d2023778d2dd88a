"""Drafts that produce tokens, on a CPU. SGLang could verify them there only with its own kernels for AMX."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.engines.vllm_speculating import decode
from support.models import converted, tiny_models

PROMPT = tiny_models.PROMPT[:32]
MTP = {"method": "mtp", "num_speculative_tokens": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def with_itself_as_a_draft(folder, change=dict, dialect="ct-int4"):
    """Return a model of one layer, whose MTP layer is that layer in bf16, and so often right."""
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = tiny_models.build(folder / "rounded", "glm", dialect, **sizes).folder
    unrounded = load_file(tiny_models.build(folder / "bf16", "glm", **sizes).folder / "model.safetensors")

    def add_draft(tensors):
        norm = tensors["model.norm.weight"]
        table = tensors["model.embed_tokens.weight"]
        table = torch.nn.functional.rms_norm(table, table.shape[1:]) * 0.04
        draft = {name.removeprefix("model.layers.0."): tensor for name, tensor in unrounded.items() if ".0." in name}
        draft |= {
            "enorm.weight": norm * 0.04,  # which leaves the embedding as it is
            "hnorm.weight": norm,
            "eh_proj.weight": torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype),
            "embed_tokens.weight": table,
            "shared_head.norm.weight": norm,
            "shared_head.head.weight": tensors["lm_head.weight"],
        }
        named = {f"model.layers.1.{name}": tensor for name, tensor in draft.items()}
        return tensors | {"model.embed_tokens.weight": table} | change(named)

    quantization = json.loads((model / "config.json").read_text()).get("quantization_config")
    if quantization:
        quantization["ignore"].append(r"re:.*layers\.1\..*")
    whole = tiny_models.rewritten(model, folder / "rewritten", add_draft)
    sizes = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    return tiny_models.reconfigured(whole, folder / "model", quantization_config=quantization, **sizes)


@pytest.mark.exhaustive
def test_drafts_produce_tokens_and_change_none(tmp_path):
    model = with_itself_as_a_draft(tmp_path / "sound")
    broken = with_itself_as_a_draft(tmp_path / "broken", tiny_models.zero_experts)
    plain, mtp, zeroed, ngram = decode(PROMPT, 48, [(model, None), (model, MTP), (broken, MTP), (model, NGRAM)])
    assert plain.tokens == mtp.tokens == zeroed.tokens == ngram.tokens and plain.drafted == 0
    assert ngram.accepted >= 5 and mtp.accepted >= 10
    assert zeroed.accepted <= 2 < zeroed.drafted, "the draft's experts must matter"


@pytest.mark.exhaustive
def test_the_mtp_layer_of_a_gguf_file_produces_tokens_and_changes_none(tmp_path):
    def without_the_drafts_experts(tensors):
        return converted.in_mixed_types(
            tensors | {"blk.1.ffn_down_exps.weight": 0 * tensors["blk.1.ffn_down_exps.weight"]}
        )

    model = with_itself_as_a_draft(tmp_path, dialect="bf16")
    converted.write_tokenizer(model, 512)
    converted.convert({tmp_path / "bf16.gguf": (model,)})
    (model / "model.safetensors").unlink()
    sound = converted.rewritten(tmp_path / "bf16.gguf", tmp_path / "sound.gguf", converted.in_mixed_types)
    broken = converted.rewritten(tmp_path / "bf16.gguf", tmp_path / "broken.gguf", without_the_drafts_experts)
    plain, mtp, zeroed = decode(PROMPT, 48, [(model, None, sound), (model, MTP, sound), (model, MTP, broken)])
    assert plain.tokens == mtp.tokens == zeroed.tokens
    assert mtp.accepted >= 10
    assert zeroed.accepted <= 2 < zeroed.drafted, "the draft's experts must matter"
