"""vLLM's options, as the plugin reads and changes them before workers start."""

from dataclasses import dataclass
from typing import Any

from moe_plugin_vllm.seam import CONFLICTS, PROMPT_CAPTURE_SIZES, private

# Settings travel in vLLM's config, which reaches every worker and is part of the key of its compile cache.
_CONFIG_KEY = "moe_plugin"


@dataclass
class Arguments:
    """vLLM's EngineArgs."""

    _engine: Any
    numa_flag: str = "--numa-bind"

    @property
    def settings(self) -> dict[str, Any]:
        return stored_settings(self._engine)

    def store(self, settings: dict[str, Any]) -> None:
        self._engine.additional_config = {**self._engine.additional_config, _CONFIG_KEY: settings}

    def check_engine(self) -> None:
        private.check()

    def conflicts(self) -> list[str]:
        engine = self._engine
        given = [name for name, fine in CONFLICTS.items() if getattr(engine, name) not in (fine, None)]
        extra = engine.additional_config if isinstance(engine.additional_config, dict) else {}
        kernels = engine.kernel_config if isinstance(engine.kernel_config, dict) else vars(engine.kernel_config)
        bypasses = [("decode_backend", extra), ("decode_backend", kernels), ("moe_backend", kernels)]
        return [f"--{name.replace('_', '-')}" for name in given] + [
            f"{key}={config[key]}" for key, config in bypasses if config.get(key) not in (None, "auto")
        ]

    def leave_experts_to_the_plugin(self) -> None:
        """vLLM chooses kernels in each layer's method, so replacing that is enough."""

    def is_on_cpu(self) -> bool:
        return private("current_platform").is_cpu()

    def cuda_architecture(self) -> int | None:
        platform = private("current_platform")
        capability = platform.get_device_capability() if platform.is_cuda() else None
        return capability and 10 * capability.major + capability.minor

    def turn_off_cuda_graphs(self) -> None:
        self._engine.compilation_config.cudagraph_mode = private("CUDAGraphMode").NONE

    def limit_captured_prompts(self, tokens: int) -> bool:
        holders = (self._engine, self._engine.compilation_config)
        if any(getattr(holder, name, None) is not None for holder in holders for name in PROMPT_CAPTURE_SIZES):
            return False
        self._engine.compilation_config.max_prefill_cudagraph_capture_tokens = tokens
        return True

    def turn_off_automatic_numa_binding(self) -> bool:
        engine = self._engine
        if automatic := engine.numa_bind is None and not engine.numa_bind_nodes and not engine.numa_bind_cpus:
            engine.numa_bind = False
        return automatic


def stored_settings(holder: Any) -> dict[str, Any]:
    return holder.additional_config.get(_CONFIG_KEY, {}) if isinstance(holder.additional_config, dict) else {}
