"""Records Granite's routes for placement.py. Run it with scripts/with-vllm.

The texts come with Python: its language reference, its source code and its licence.
"""

import argparse
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from local_server import GRANITE

TOKENS = 768  # of each text


def texts() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    code = (library / "argparse.py").read_text()
    return [topics["execmodel"], code[code.index("class HelpFormatter") :], (library / "LICENSE.txt").read_text()]


def record() -> np.ndarray:
    """Expert ids, as [tokens, layers, k], for one text after another."""
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokenizer, inputs, recorded = AutoTokenizer.from_pretrained(GRANITE), [], []
    blocks: list[Any] = [layer.block_sparse_moe for layer in model.model.layers]
    for block in blocks:
        block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    for text in texts():
        inputs.clear()
        with torch.no_grad():
            model.model(tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS])
            logits = [x @ next(block.router.parameters()).T for x, block in zip(inputs, blocks, strict=True)]
        recorded.append(torch.stack(logits, 1).topk(model.config.num_experts_per_tok).indices.numpy())
    return np.concatenate(recorded).astype(np.int16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the .npy file to write")
    with parser.parse_args().out.open("wb") as file:  # first, so that a bad path fails at once
        np.save(file, record())
