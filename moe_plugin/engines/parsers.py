"""The parsers with which each engine finds a family's tool calls and reasoning in its output."""

from dataclasses import dataclass

from moe_plugin.model.architecture import Architecture


@dataclass(frozen=True)
class Parsers:
    """An engine's names for the parsers of a model. One is empty if there is none."""

    tools: str = ""
    reasoning: str = ""


# SGLang can tell many from the chat template.
_DETECTED = Parsers("auto", "auto")
_UNKNOWN = (Parsers(), _DETECTED)

# vLLM's and SGLang's, by the start of a config's model_type, or by a name that `_family` gives. The longest counts.
FAMILIES = {
    "deepseek_r1": (Parsers("deepseek_v3", "deepseek_r1"), Parsers("deepseekv3", "deepseek-r1")),
    "deepseek_v3": (Parsers("deepseek_v3"), Parsers("deepseekv3")),
    "deepseek_v31": (Parsers("deepseek_v31", "deepseek_v3"), Parsers("deepseekv31", "deepseek-v3")),
    "deepseek_v32": (Parsers("deepseek_v32", "deepseek_v3"), Parsers("deepseekv32", "deepseek-v3")),
    "deepseek_v4": (Parsers("deepseek_v4", "deepseek_v4"), Parsers("deepseekv4", "deepseek-v4")),
    "deepseek_v41": (Parsers("deepseek_v41", "deepseek_v41"), Parsers("deepseekv41", "deepseek-v41")),
    "gemma4": (Parsers("gemma4", "gemma4"), Parsers("gemma4", "gemma4")),
    "glm4_moe": (Parsers("glm45", "glm45"), Parsers("auto", "glm45")),  # 4.7 changed the format and not the type
    "glm4_moe_lite": (Parsers("glm47", "glm47"), Parsers("glm47", "glm45")),
    "glm5": (Parsers("glm47", "glm47"), Parsers("glm47", "glm45")),
    "glm_moe_dsa": (Parsers("glm47", "glm47"), Parsers("glm47", "glm45")),
    "gpt_oss": (Parsers("openai", "openai_gptoss"), Parsers("gpt-oss", "gpt-oss")),
    # SGLang has no parser for Granite 3's list in JSON, but under this one it reads that where a call is required.
    "granitemoe": (Parsers("granite"), Parsers("pythonic")),
    "granitemoehybrid": (Parsers("granite4"), Parsers("hermes")),
    "hunyuan_v1_moe": (Parsers("hunyuan_a13b", "hunyuan_a13b"), _DETECTED),
    "hy_v3": (Parsers("hy_v3", "hy_v3"), _DETECTED),
    "kimi_k2": (Parsers("kimi_k2", "kimi_k2"), Parsers("kimi_k2", "kimi_k2")),
    "kimi_k3": (Parsers("kimi_k3", "kimi_k3"), Parsers("kimi_k3", "kimi_k3")),
    "lfm2_moe": (Parsers("lfm2"), Parsers("lfm2")),
    "llama4": (Parsers("llama4_pythonic"), Parsers("pythonic")),
    "longcat": (Parsers("longcat"), _DETECTED),
    "minimax_m2": (Parsers("minimax_m2", "minimax_m2"), Parsers("minimax-m2", "minimax")),
    "minimax_m3": (Parsers("minimax_m3", "minimax_m3"), Parsers("minimax-m3", "minimax-m3")),
    "nemotron_h": (Parsers("qwen3_coder", "nemotron_v3"), Parsers("qwen3_coder", "nemotron_3")),
    "qwen3": (Parsers("hermes", "qwen3"), Parsers("qwen", "qwen3")),
    "qwen3_5": (Parsers("qwen3_coder", "qwen3"), Parsers("qwen3_coder", "qwen3")),
    "qwen3_coder": (Parsers("qwen3_coder"), Parsers("qwen3_coder")),
    "qwen4_exp": (Parsers("qwen3_coder", "qwen3"), Parsers("qwen3_coder", "qwen3")),
    "step3p": (Parsers("step3p5", "step3p5"), Parsers("step3p5", "step3p5")),
}
ENGINE_ORDER = ("vllm", "sglang")


def choose(engine: str, model: Architecture, name: str, template: str) -> Parsers:
    """Return an engine's parsers for a model. Its chat template tells models of one type apart, or else its name."""
    title = name.rstrip("/").rpartition("/")[2].lower()
    family = _family(str(model.values.get("model_type") or model.config.model_type), title, template)
    parsers = FAMILIES.get(family, _UNKNOWN)[ENGINE_ORDER.index(engine)]
    return parsers if _may_reason(family, title, template) else Parsers(parsers.tools)


def _family(model_type: str, title: str, template: str) -> str:
    """Return a model's key in FAMILIES. It is empty if there is none."""
    family = max((key for key in FAMILIES if model_type.startswith(key)), key=len, default="")
    if family == "qwen3" and ("<function=" in template if template else "coder" in title):
        return "qwen3_coder"
    if family == "deepseek_v3" and ("thinking" in template if template else "v3.1" in title):
        return "deepseek_v31"
    if family == "deepseek_v3" and ("</think>" in template if template else "r1" in title):
        return "deepseek_r1"
    return family


def _may_reason(family: str, title: str, template: str) -> bool:
    """Return False for a model that never reasons, though others of its family do.

    A parser of reasoning would take its whole answer for that.
    """
    if family == "qwen3":  # whose templates all strip the reasoning from earlier turns
        return "<think>" in template.rpartition("add_generation_prompt")[2] if template else "instruct" not in title
    if family == "kimi_k2":
        return "<think>" in template if template else "instruct" not in title
    return True
