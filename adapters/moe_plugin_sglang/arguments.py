"""Reads and adjusts SGLang's options, before any worker starts."""

import dataclasses
import json
import os
from typing import Any

from moe_plugin.engines import workload
from moe_plugin.engines.sglang import SGLANG
from moe_plugin.serving.dense import config as dense_config
from moe_plugin.serving.frontend import gguf_model, refusals, sizing
from moe_plugin_sglang import drafts, hooks
from moe_plugin_sglang.names import CONFLICTS, GRAPHS_OFF, PLAIN_BACK_ENDS, private

_SETTINGS = "_moe_plugin"  # an attribute of ServerArgs, which is pickled with it
_USUAL_STEPS = 3  # of a draft
# With it, models scale their routes and layers pad their weights for AITER's kernel.
_AITER = "AITER (SGLANG_USE_AITER=0 turns it off)"


@dataclasses.dataclass
class Arguments:
    """SGLang's ServerArgs, before they are resolved, behind the interface `frontend.arguments.Arguments`."""

    _server: Any
    numa_flag: str = "--numa-node"

    @property
    def settings(self) -> dict[str, Any]:
        return getattr(self._server, _SETTINGS, {})

    def store(self, settings: dict[str, Any]) -> None:
        setattr(self._server, _SETTINGS, settings)

    @property
    def model(self) -> str:
        return self._server.model_path

    def serve_gguf_model(self, model: gguf_model.GgufModel) -> None:
        server = self._server
        overrides = {"eos_token_id": model.stop_tokens or None} | json.loads(server.json_model_override_args)
        self._set(
            served_model_name=server.served_model_name or server.model_path.replace(":", "-"),  # a colon names a LoRA
            tokenizer_path=server.tokenizer_path or str(model.tokenizer),
            json_model_override_args=json.dumps(overrides),
            model_path=model.original,
        )

    def check_engine(self) -> None:
        private.check_release()
        hooks.require_applied()

    def conflicts(self) -> list[str]:
        defaults = type(self._server)(model_path=self._server.model_path)
        given = []
        for name, allowed in CONFLICTS.items():
            value = getattr(self._server, name)
            if value is not False and value not in (getattr(defaults, name), *allowed):
                flag = f"--{name.replace('_', '-')}"
                given.append(f"{flag} {value}" if allowed else flag)
        if private("utils").is_hip() and private("envs").SGLANG_USE_AITER.get():
            given.append(_AITER)
        return given

    def batch_invariance_flag(self) -> str | None:
        if self._server.rl_on_policy_target is not None:  # which implies the other
            return "--rl-on-policy-target"
        return "--enable-deterministic-inference" if self._server.enable_deterministic_inference else None

    def leave_experts_to_the_plugin(self) -> None:
        """Turn off the fusion of shared experts, and choose plain MoE back ends.

        Some checkpoints are refused with any runner but one, so the runner is set only after SGLang has chosen.
        """
        self._set(disable_shared_experts_fusion=True, **PLAIN_BACK_ENDS | {"moe_runner_backend": "auto"})

    def adapt_to_the_model(self) -> None:
        """Change the config as the dense weights need. On CUDA, take the plan's sizes where the user has set none."""
        if not self.settings:
            return
        capability = None if self.is_on_cpu() else self.compute_capability()
        if capability is not None:
            os.environ.setdefault("SGLANG_MAX_KV_CHUNK_CAPACITY", str(workload.UNPACKED_TOKENS))
        server = self._server
        overrides = json.loads(server.json_model_override_args)
        try:
            config = private("get_config")(server.model_path, server.trust_remote_code, server.revision, overrides)
        except (OSError, ValueError):  # SGLang may yet find the model elsewhere, or will say why not
            return
        changes = {}
        if server.quantization is None:
            changes = dense_config.overrides(config, self.settings["gguf"], server.model_path, server.revision)
        if changes:
            for key, value in changes.items():
                overrides[key] = (overrides[key] | value) if isinstance(value, dict) and key in overrides else value
            self._set(json_model_override_args=json.dumps(overrides))
        if capability is None:
            return
        refusals.require_engine_support(SGLANG, config, capability)
        if sizing.takes_planned_sizes(self.settings):
            os.environ.setdefault(SGLANG.balance_variable, "0")  # experts take up what a larger GPU has more
            self._take_planned_sizes(config.to_dict())

    def _take_planned_sizes(self, config: dict[str, Any]) -> None:
        """Set each size that the user has left unset to the plan's."""
        server = self._server
        chunk = server.chunked_prefill_size
        context = server.max_total_tokens or server.context_length
        has_mtp = drafts.is_the_models_mtp(server, server)
        asked = sizing.Server(
            SGLANG,
            config,
            int(private("get_device_memory_capacity")("cuda")) << 20,
            context,
            server.tp_size,
            context if chunk and chunk < 0 else chunk,  # -1 turns chunks off
            server.max_running_requests,
            "fp8" if server.kv_cache_dtype.startswith("fp8") else None,
            server.pp_size,
            spans_hosts=server.nnodes > 1,
            takes_images=not (getattr(server, "language_model_only", False) or config.get("language_model_only")),
            draft_tokens=(server.speculative_num_steps or _USUAL_STEPS) if has_mtp else 0,
        )
        flags = sizing.planned_flags(asked, self.settings)
        if server.mamba_full_memory_ratio != type(server)(model_path=server.model_path).mamba_full_memory_ratio:
            flags.pop("--max-mamba-cache-size", None)
        names = {flag: flag.removeprefix("--").replace("-", "_") for flag in flags}
        taken = {flag: value for flag, value in flags.items() if getattr(server, names[flag]) is None}
        self._set(**{names[flag]: value for flag, value in taken.items()})
        sizing.report(taken)

    def is_on_cpu(self) -> bool:
        return self._server.device == "cpu" if self._server.device else private("utils").is_cpu()

    def compute_capability(self) -> int | None:
        if not private("utils").is_cuda():
            return None
        major, minor = private("utils").get_device_capability()
        return 10 * major + minor

    def turn_off_cuda_graphs(self) -> None:
        self._set(cuda_graph_config=None, **GRAPHS_OFF)

    def limit_captured_prompts(self, tokens: int) -> bool:
        server = self._server
        if server.cuda_graph_max_bs_prefill or server.cuda_graph_bs_prefill or server.cuda_graph_config:
            return False
        self._set(cuda_graph_max_bs_prefill=tokens)
        return True

    def turn_off_automatic_numa_binding(self) -> bool:
        is_automatic = self._server.numa_node is None and "SGLANG_AUTO_NUMA_BIND" not in os.environ
        if is_automatic:
            os.environ["SGLANG_AUTO_NUMA_BIND"] = "0"
        return is_automatic

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            setattr(self._server, name, value)
