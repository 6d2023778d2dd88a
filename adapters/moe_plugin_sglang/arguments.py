"""SGLang's options, as the plugin reads and changes them before workers start."""

import dataclasses
import os
from typing import Any

from moe_plugin_sglang.seam import CONFLICTS, GRAPHS_OFF, PLAIN_BACK_ENDS, private

_SETTINGS = "_moe_plugin"  # an attribute of ServerArgs, which is pickled with it


@dataclasses.dataclass
class Arguments:
    """SGLang's ServerArgs, before they are resolved."""

    _server: Any
    numa_flag: str = "--numa-node"

    @property
    def settings(self) -> dict[str, Any]:
        return getattr(self._server, _SETTINGS, {})

    def store(self, settings: dict[str, Any]) -> None:
        setattr(self._server, _SETTINGS, settings)

    def check_engine(self) -> None:
        private.check()

    def conflicts(self) -> list[str]:
        defaults = type(self._server)(model_path=self._server.model_path)
        return [
            f"--{name.replace('_', '-')}" + (f" {value}" if fine else "")
            for name, fine in CONFLICTS.items()
            if (value := getattr(self._server, name)) is not False and value not in (getattr(defaults, name), *fine)
        ]

    def leave_experts_to_the_plugin(self) -> None:
        self._set(disable_shared_experts_fusion=True, **PLAIN_BACK_ENDS)

    def is_on_cpu(self) -> bool:
        return self._server.device == "cpu" if self._server.device else private("utils").is_cpu()

    def cuda_architecture(self) -> int | None:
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
        if automatic := self._server.numa_node is None and "SGLANG_AUTO_NUMA_BIND" not in os.environ:
            os.environ["SGLANG_AUTO_NUMA_BIND"] = "0"
        return automatic

    def _set(self, **values: object) -> None:
        for name, value in values.items():
            setattr(self._server, name, value)
