"""The model classes of the installed engine, which `moe_plugin/engines` lists so that a plan need not import it.

For another release, run: scripts/with-vllm python tests/support/engines/model_classes.py vllm, and likewise for SGLang.
"""

import ast
import importlib.util
import sys
import textwrap
from pathlib import Path


def vllm():
    from vllm.model_executor.models import registry

    return {*registry._VLLM_MODELS} - {*registry._SPECULATIVE_DECODING_MODELS}


def sglang():
    """Its registry imports every model, and passes over those that need a GPU's libraries. So this reads them."""
    names = {"DeepseekV41ForCausalLM", "LongcatCausalLM", "LongcatFlashNgramForCausalLM"}  # which it renames
    for path in Path(importlib.util.find_spec("sglang").origin).parent.glob("srt/models/*.py"):
        for node in ast.walk(ast.parse(text)) if "EntryClass" in (text := path.read_text()) else ():
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "EntryClass":
                names |= {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
    return names


BY_ENGINE = {"vllm": vllm, "sglang": sglang}

if __name__ == "__main__":
    target = Path(__file__).parents[3] / f"moe_plugin/engines/{sys.argv[1]}_models.txt"
    target.write_text(textwrap.fill(" ".join(sorted(BY_ENGINE[sys.argv[1]]())), 120) + "\n")
