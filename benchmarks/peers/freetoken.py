"""FreeToken's CPU executor."""

import math
import os

import torch

from moe_plugin.host.cores import process_cores
from peers import extensions
from peers.workload import Call, Workload, installed


class FreeToken:
    def __init__(self, workload: Workload, threads: int, max_tokens: int) -> None:
        native, shape = extensions.load("_cpu_moe", "freetoken/kernel/_cpu_moe.*.so"), workload.shape
        name, options, parts = _encoding(workload)
        variant = ""
        if name == "gguf":
            variant, table = _best_ggml_kernels()
            native.set_ggml_cpu(table)
        self._banks = {}
        for suffix, (gate, up, down) in parts.items():
            self._banks[f"gate_up{suffix}"] = workload.copies(torch.cat([gate, up], dim=1))
            self._banks[f"down{suffix}"] = workload.copies(down)
        self._by_layer = {key: torch.tensor([bank.data_ptr()]) for key, bank in self._banks.items()}
        self._x, self._out = torch.zeros(2, max_tokens, shape.width, dtype=torch.bfloat16)
        self._weights = torch.zeros(max_tokens, shape.top_k)
        self._ids = self._weights.int()
        self._executor = native.CpuMoeExecutor(
            num_threads=threads,
            num_layers=1,
            num_experts=shape.experts,
            top_k=shape.top_k,
            hidden_size=shape.width,
            inter_size=shape.intermediate,
            max_tokens=max_tokens,
            activation_id=0,
            apply_router_weight_on_input=0,
            formats=[(name, {key: table.data_ptr() for key, table in self._by_layer.items()}, options)],
            layer_formats=[0],
            swiglu_alpha=0.0,
            swiglu_limit=math.inf,
            core_ids=[cpus[0] for cpus in process_cores().cores[:threads]],
            x_ptr=self._x.data_ptr(),
            ids_ptr=self._ids.data_ptr(),
            w_ptr=self._weights.data_ptr(),
            y_ptr=self._out.data_ptr(),
        )
        self._executor.set_spin_wait(len(os.sched_getaffinity(0)) >= threads + 2)  # its own rule
        self.kernel = variant or self._executor.isa_name()

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        tokens = len(x)
        self._x[:tokens], self._weights[:tokens] = x, weights
        return Call(self._ids[:tokens], lambda: self._executor.run(0, tokens), lambda: self._out[:tokens])


def _encoding(workload: Workload) -> tuple[str, dict[str, int], dict[str, list[torch.Tensor]]]:
    """Its name for the format, the options, and by suffix each tensor of the gate, up and down projections."""
    data = [own.data.view(torch.uint8) for own in workload.projections]
    scales = [own.scale for own in workload.projections if own.scale is not None]
    if workload.format == "bf16":
        return "bf16", {}, {"": data}
    if workload.format == "fp8":
        strides = {"gu_scale_stride": scales[0].shape[-1], "dn_scale_stride": scales[2].shape[-1]}
        return "fp8_block", strides, {"": data, "_scale": [scale.bfloat16() for scale in scales]}
    if workload.format == "nvfp4":
        by_row = [torch.ones(scale.shape[:2]) for scale in scales]
        return "nvfp4", {}, {"": data, "_scale": [scale.view(torch.uint8) for scale in scales], "_global": by_row}
    kind, blocks = workload.as_gguf()
    return "gguf", {"gate_up_type": int(kind), "down_type": int(kind)}, {"": blocks}


def _best_ggml_kernels() -> tuple[str, int]:
    folder, wanted = "freetoken/kernel/ggml_cpu", os.environ.get("FREETOKEN_GGML_CPU_VARIANT", "*")
    names = [path.name.partition(".")[0] for path in installed(f"packages/{folder}").glob(f"_{wanted}.*.so")]
    best = max((extensions.load(name, f"{folder}/{name}.*.so") for name in names), key=lambda module: module.score())
    return best.__name__.lstrip("_"), best.api()
