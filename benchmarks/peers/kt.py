"""kt-kernel, the CPU back end of KTransformers."""

import ctypes
import os

import torch

from moe_plugin.host.tiers import TIERS, missing_features
from peers import extensions
from peers.workload import Call, UnsupportedError, Workload, installed

_MOST_MISSED_ENDS = 3
# Every class that runs a format. Those named AMX use AVX-512 where there is no AMX.
_LLAMAFILE = ("MOE",)
CLASSES = {
    "int4": ("AMXInt4_KGroup_MOE", "AMXInt4_KGroupBlocked_MOE", "AVXVNNI256RawInt4_MOE", "AVX2RawInt4_MOE"),
    "fp8": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "mxfp4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
    "nvfp4": ("AVX2MXFP4_MOE",),
    "bf16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "iq4_nl": (),  # it aborts
    "iq2_xxs": (),  # its output is wrong
    **dict.fromkeys(("q4_0", "q5_0", "q4_k", "q8_0"), _LLAMAFILE),
}


class KtKernel:
    def __init__(self, workload: Workload, threads: int, name: str, max_tokens: int) -> None:
        self._parking = None
        if threads >= len(os.sched_getaffinity(0)):
            self._parking = ctypes.CDLL(str(installed("park_caller.so")), ctypes.RTLD_GLOBAL)
        variant = extensions.load("detect", "kt_kernel/_cpu_detect.py").detect_cpu_features()
        native = extensions.load("kt_kernel_ext", f"kt_kernel/_kt_kernel_ext_{variant}.*.so")
        if not hasattr(native.moe, name) or ("AVXVNNI" in name and missing_features(TIERS["avx_vnni"])):
            raise UnsupportedError
        self.kernel = f"{variant}/{name}"

        pool = native.WorkerPoolConfig()
        pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [threads]
        self._queue, shape = native.CPUInfer(pool), workload.shape
        config = native.moe.MOEConfig(shape.experts, shape.top_k, shape.width, shape.intermediate, 0)
        config.pool, config.max_len = self._queue.backend_, max(max_tokens, 32)
        banks = [workload.copies(own.data.view(torch.uint8)) for own in workload.projections]
        scales = [workload.copies(_scales(own.scale)) for own in workload.projections if own.scale is not None]
        if name in _LLAMAFILE:
            kinds = native.kvcache.ggml_type
            config.gate_proj, config.up_proj, config.down_proj = (bank.data_ptr() for bank in banks)
            config.gate_type = config.up_type = config.down_type = kinds(int(workload.as_gguf()[0]))
            config.hidden_type = kinds.BF16
            config.m_block, config.group_min_len, config.group_max_len = 32, 10, config.max_len  # as its wrapper has
        else:
            config.gate_projs, config.up_projs, config.down_projs = map(_addresses, banks)
        if scales:
            config.gate_scales, config.up_scales, config.down_scales = map(_addresses, scales)
            config.quant_config.bits = 8 if workload.format == "fp8" else 4
            config.quant_config.group_size = shape.width // scales[0].shape[-1]
            config.quant_config.zero_point = False
        self._layer, order = getattr(native.moe, name)(config), torch.arange(shape.experts)
        self._queue.submit(self._layer.load_weights_task(order.data_ptr()))
        self._queue.sync()
        self._borrowed = (order, scales, None if name.startswith("AMX") else banks)  # those copy their weights

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        ids, out = torch.zeros(weights.shape, dtype=torch.int64), torch.zeros_like(x)
        buffers = (torch.tensor([len(x)], dtype=torch.int32), ids, weights, x, out)

        def run() -> None:
            tokens, *addresses = (buffer.data_ptr() for buffer in buffers)
            if self._parking and self._parking.park_during_next_job() >= _MOST_MISSED_ENDS:
                raise RuntimeError("its jobs' ends go unnoticed, so it cannot be timed. Give --threads a core less.")
            self._layer.forward(tokens, ids.shape[1], *addresses, False)

        return Call(ids, run, lambda: out)


def _scales(scale: torch.Tensor) -> torch.Tensor:
    """As its loader converts them."""
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    return scale if scale.dtype == torch.float32 else scale.bfloat16()


def _addresses(bank: torch.Tensor) -> list[list[int]]:
    return [[expert.data_ptr() for expert in bank]]
