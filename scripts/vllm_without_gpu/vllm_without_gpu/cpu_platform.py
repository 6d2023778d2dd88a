"""vLLM's CPU platform, made to run from the CUDA wheel."""

import os
from typing import Any
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_without_gpu import KERNELS_VARIABLE

# Only the AVX2 kernels are built, so vLLM must not choose others on a newer CPU. Plain AVX-512 stays visible:
# hiding it would change Inductor's vector width, and make it misread code that it has cached.
for feature in ("amx_fp16", "amx_tile", "avx512_bf16"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)


class WheelOnCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(os.environ[KERNELS_VARIABLE])

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        # The only runner that needs no Triton; upstream selects it on Arm. Only the other can speculate.
        return not os.environ.get("TRITON_INTERPRET")

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # On x86 vLLM insists on triton-cpu, which the runner above never calls.
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        # The native rotary kernel gives wrong results on MLA's strided queries and keys.
        custom_ops = vllm_config.compilation_config.custom_ops
        if "-rotary_embedding" not in custom_ops:
            custom_ops.append("-rotary_embedding")
