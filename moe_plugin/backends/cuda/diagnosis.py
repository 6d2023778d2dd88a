"""What `moe-plugin doctor` says of NVIDIA's GPUs and of nvcc."""

from collections.abc import Callable
from pathlib import Path

import torch

from moe_plugin.backends.base import Backend
from moe_plugin.backends.cuda.compiling import toolkit
from moe_plugin.backends.gpu.check import try_usual_kernels
from moe_plugin.util.errors import PluginError
from moe_plugin.util.findings import Finding

ON_ROCM = "Use --moe-placement cpu, or --moe-placement hybrid with --moe-device vulkan."


def gpu(open_gpu: Callable[[], Backend]) -> Finding:
    """Return whether torch sees an NVIDIA GPU, and whether the kernels work on it."""
    if torch.version.hip and torch.cuda.is_available():
        return Finding("gpu", f"{torch.cuda.get_device_name()}, on ROCm. {ON_ROCM}")
    if torch.cuda.is_available():
        return _try_kernels(open_gpu)
    if Path("/proc/driver/nvidia/version").exists():
        remedy = "Install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES."
        return Finding("gpu", "there is an NVIDIA driver, but torch sees no GPU", "warning", remedy)
    return Finding("gpu", "none; the engine must be able to run on a CPU")


def _try_kernels(open_gpu: Callable[[], Backend]) -> Finding:
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    try:
        verdict = try_usual_kernels(open_gpu())
    except PluginError as error:
        return Finding("gpu", f"{names}; a server will step down to a slower way of using it", "warning", str(error))
    return Finding("gpu", f"{names}; {verdict}")


def nvcc() -> Finding:
    """Return which nvcc would be used, and whether it suits the GPU and the driver."""
    compute_capability = None
    if torch.cuda.is_initialized():
        major, minor = torch.cuda.get_device_capability()
        compute_capability = 10 * major + minor
    driver = toolkit.driver_release()
    found = toolkit.find_toolkit(compute_capability)
    if found:
        remedy = f"Install a CUDA release that suits, and point {toolkit.NVCC_VARIABLE} at its nvcc."
        if compute_capability and compute_capability not in found.compute_capabilities:
            return Finding("nvcc", f"{found}, which cannot compile for sm_{compute_capability}", "warning", remedy)
        if driver and found.version[0] > driver[0]:
            return Finding("nvcc", f"{found}, but the driver runs only CUDA {driver[0]}", "warning", remedy)
        return Finding("nvcc", f"{found}, at {found.nvcc}")
    if torch.cuda.is_available():
        return Finding("nvcc", "none, so only cached CUDA kernels can be used", "warning", toolkit.REMEDY)
    return Finding("nvcc", "none, and only a GPU would need it")
