"""The families whose dense weights can be taken from a GGUF file. Each file here undoes the converter for one."""

from moe_plugin.checkpoint.gguf.families.base import Family
from moe_plugin.checkpoint.gguf.families.deepseek import DeepSeek
from moe_plugin.checkpoint.gguf.families.gemma4 import Gemma4
from moe_plugin.checkpoint.gguf.families.glm4 import Glm4
from moe_plugin.checkpoint.gguf.families.gpt_oss import GptOss
from moe_plugin.checkpoint.gguf.families.granite import Granite
from moe_plugin.checkpoint.gguf.families.minimax import MiniMax
from moe_plugin.checkpoint.gguf.families.mixtral import Mixtral
from moe_plugin.checkpoint.gguf.families.nemotron import Nemotron
from moe_plugin.checkpoint.gguf.families.qwen3 import Qwen3
from moe_plugin.checkpoint.gguf.families.qwen3_5 import Qwen35
from moe_plugin.checkpoint.gguf.families.qwen3_8 import Qwen38
from moe_plugin.checkpoint.gguf.families.qwen3_next import Qwen3Next

FAMILIES: tuple[type[Family], ...] = (
    DeepSeek,
    Gemma4,
    Glm4,
    GptOss,
    Granite,
    MiniMax,
    Mixtral,
    Nemotron,
    Qwen3,
    Qwen35,
    Qwen38,
    Qwen3Next,
)
