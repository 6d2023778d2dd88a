"""What the plugin knows of each engine without importing it: its release, its memory rules and its flags."""

from moe_plugin.engines.base import Engine
from moe_plugin.engines.sglang import SGLANG
from moe_plugin.engines.vllm import VLLM

ENGINES: dict[str, Engine] = {engine.distribution: engine for engine in (VLLM, SGLANG)}
