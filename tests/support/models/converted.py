"""Tiny models as llama.cpp's own converter writes them. A writer of ours would share the reader's mistakes."""

import json
import os
import re
import subprocess
import sys

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from support.models import tiny_models
from support.models.architectures import ARCHITECTURES, AS_PUBLISHED, COMMON
from support.tools import llama_cpp_source

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"

# The converter refuses a tokenizer that it has not seen, and some families insist on their own special tokens.
_CONVERT = """
import json, runpy, sys
source, jobs = sys.argv[1], json.loads(sys.argv[2])
sys.path[:0] = [source, source + "/gguf-py"]
import conversion, transformers
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "default"
for class_name, arguments in jobs:
    model_class = conversion.get_model_class(class_name)
    model_class.set_vocab = TextModel._set_vocab_gpt2
    model_class.no_mtp = False  # which an earlier job may have set
    sys.argv[1:] = arguments
    runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""
# Each as its makers publish it, with every optional tensor.
_CHANGES = {
    "glm": {"attention_bias": True, "use_qk_norm": True},
    "qwen3.8": {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 3},
    "gemma4": {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 128},
}


def original(folder, architecture, **changes):
    """Writes a checkpoint with a tokenizer. No norm or bias has its initial value, so a mix-up of two would show."""
    tensors = tiny_models._random_tensors(folder, architecture, _CHANGES.get(architecture, {}) | changes)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in tensors.items():
        if tensor.dim() == 1 and tensor.is_floating_point() and "per_expert_scale" not in name:
            tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
            tensor[tensor.abs() < 2**-14] = 0  # the converter adds 1 to some norms, which would round these
    tiny_models.save(folder, tensors)
    tiny_models._configure(folder, **AS_PUBLISHED.get(architecture, {}))
    write_tokenizer(folder, (COMMON | ARCHITECTURES[architecture][1] | changes)["vocab_size"])
    return folder


def write_tokenizer(folder, size, last="<|end|>"):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "abcdefghijklmnopqrstuvwxyz" for second in "abcdefghijklmnopqrstuvwxyz"]
    merges = merges[: size - len(alphabet) - 4]
    tokens = ["<pad>", "<s>", "</s>", *alphabet, *map("".join, merges), last]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": [last]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=TEMPLATE, **special)
    tokenizer.save_pretrained(folder)


def convert(jobs):
    """`jobs` maps each file to its original's folder and the converter's options. One process makes them all."""
    listed = []
    for path, (folder, *options) in jobs.items():
        config = json.loads((folder / "config.json").read_text())
        class_name = config["architectures"][0]
        expects_mtp = re.match("Qwen3(Next|_5)|Qwen4|Glm|Nemotron", class_name)
        no_mtp = ["--no-mtp"] if expects_mtp and not config.get("mtp_num_hidden_layers") else []
        listed.append((class_name, [str(folder), "--outfile", str(path), "--outtype", "bf16", *no_mtp, *options]))
    command = [sys.executable, "-c", _CONVERT, str(llama_cpp_source()), json.dumps(listed)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr[-3000:]


def rewritten(source, path, change=lambda tensors: tensors, fields=None):
    """Copies a file. `change` edits its arrays of floats by name, and may replace one with its bytes and their type."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in (fields or {}):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[1] if field.types[1:] else None)
    for key, value in (fields or {}).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
    for name, tensor in change(_floats(source)).items():
        if name.endswith("_exps.weight") and not isinstance(tensor, tuple):  # there is no kernel for fp32
            tensor = (gguf.quants.quantize(tensor, gguf.GGMLQuantizationType.BF16), gguf.GGMLQuantizationType.BF16)
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _floats(path):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: gguf.quants.dequantize(np.array(tensor.data), tensor.tensor_type) for tensor in tensors}


def in_mixed_types(tensors):
    """Quantizes what llama.cpp would, with three types in turn, so that a fused layer has several."""
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q5_0", "Q5_1")]
    quantized = dict(tensors)
    for index, (name, values) in enumerate(tensors.items()):
        is_matrix = name.endswith(".weight") and values.ndim > 1 and values.shape[-1] % 32 == 0
        if is_matrix and not re.search("gate_inp|norm", name):
            kind = kinds[0] if "_exps" in name else kinds[index % 3]
            quantized[name] = (gguf.quants.quantize(values, kind), kind)
    return quantized


def with_the_values_of(path, original_folder, folder):
    """Returns transformers' answers for the original, once its dense matrices are rounded as this file's are.

    Rows are matched by their sorted values, so that nothing here knows what the converter does. Those that it has
    transposed are not found, and stay as they were.
    """
    exact = _floats(path.with_name("bf16.gguf"))
    rounded_rows = {}
    for name, rounded in _floats(path).items():
        width = rounded.shape[-1]
        for row, values in zip(exact[name].reshape(-1, width), rounded.reshape(-1, width), strict=True):
            order = row.argsort(kind="stable")
            rounded_rows[row[order].tobytes()] = values[order]

    def round_rows(tensor):
        rows = tensor.float().numpy().reshape(-1, tensor.shape[-1]).copy()
        for row in rows:
            order = row.argsort(kind="stable")
            row[order] = rounded_rows.get(row[order].tobytes(), row[order])
        return torch.from_numpy(rows).view(tensor.shape)

    tensors = load_file(original_folder / "model.safetensors")
    changed = {name: round_rows(tensor) if tensor.dim() > 1 else tensor for name, tensor in tensors.items()}
    return tiny_models.evaluate(tiny_models.rewritten(original_folder, folder, lambda _: changed), tiny_models.PROMPT)
