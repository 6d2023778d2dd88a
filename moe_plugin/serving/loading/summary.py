"""The lines of the log that say what a worker has loaded."""

from collections import Counter
from collections.abc import Sequence

from moe_plugin.backends.base import Backend, Layer
from moe_plugin.serving.layer_stages import PlacedLayer
from moe_plugin.util.log import format_bytes, log


def log_summary(backend: Backend, placed: Sequence[PlacedLayer], built: Sequence[Layer]) -> None:
    kernels = Counter(layer.kernel for layer in built)
    formats = dict.fromkeys(name for kernel in kernels for name in kernel.split("/")[0].split("+"))
    log.info(
        "took over %d MoE layers of %d experts: format %s, kernel %s, %d threads, %s of RAM",
        len(built),
        built[0].experts,
        ", ".join(formats),
        ", ".join(kernel if len(kernels) == 1 else f"{kernel} ({count})" for kernel, count in kernels.items()),
        backend.options_on_host(placed[0].config.options).thread_count,
        format_bytes(sum(layer.host_bytes for layer in built)),
    )
    if not backend.is_gpu:
        return
    measurements = placed[0].builder.describe_measurements()
    log.info(
        "%s holds %d of %d experts, in %s%s",
        backend.name,
        sum(layer.gpu_experts for layer in placed),
        sum(layer.experts for layer in built),
        format_bytes(sum(layer.device_bytes for layer in built)),
        f"; {measurements}" if measurements else "",
    )
