"""The functions of SGLang's that the plugin wraps, through SGLang's registry of hooks.

The registry takes hooks only while plugins load, before anyone knows whether this one is wanted. So each target gets
one that does nothing until `add` or `adding` gives it a wrapper. The registry only logs a hook that it cannot apply,
so `require_applied` checks them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from moe_plugin_sglang.names import private

# It takes the function that it wraps, and then that function's arguments.
Wrapper = Callable[..., Any]

# Each has the name of its owner in `names.py`. Why it is wrapped, and until when, is said beside its wrapper.
TARGETS = (
    "ServerArgs.add_cli_args",
    "ServerArgs.from_cli_args",
    "ServerArgs.resolve_once",
    "ModelRunner.load_model",
    "Scheduler.handle_freeze_gc",
    "forward_batch_info.enable_num_token_non_padded",
    "TokenizerControlMixin.release_memory_occupation",
    "_TorchMemorySaverAdapterReal.pause",
    "_TorchMemorySaverAdapterReal.resume",
    "loader._initialize_model",
    "loader.device_loading_context",
    "loader.download_weights_from_hf",
    "FusedMoE.__init__",
    "LinearBase.__init__",
    "UnquantizedLinearMethod.create_weights",
    "UnquantizedEmbeddingMethod.create_weights",
    "Fp8LinearMethod.create_weights",
    "Fp8LinearMethod.process_weights_after_loading",
    "LoRAAdapter._process_weight",
    "LoRAManager.load_lora_weights",
    "LoRAManager.load_lora_weights_from_tensors",
    "LoRAMemoryPool._get_num_local_experts",
)

_wrappers: dict[str, list[Wrapper]] = {target: [] for target in TARGETS}
_registered: set[str] = set()


def register() -> None:
    """Register a hook on each target. SGLang applies them once every plugin has been loaded."""
    registry = private("HookRegistry")
    for target in TARGETS:
        if _path(target) not in registry._patched:  # or the registry would pass over ours
            registry.register(_path(target), functools.partial(_call, _wrappers[target]), private("HookType").AROUND)
            _registered.add(target)


def require_applied() -> None:
    """Raise PluginError unless SGLang has applied every one of our hooks."""
    applied = private("HookRegistry")._patched
    failed = [target for target in TARGETS if target not in _registered or _path(target) not in applied]
    if failed:
        raise private.lacking([f"a hook on {target}" for target in failed])


def add(target: str, wrapper: Wrapper) -> None:
    """Wrap a target from now on. Adding the same wrapper again changes nothing."""
    if wrapper not in _wrappers[target]:
        _wrappers[target].append(wrapper)


@contextlib.contextmanager
def adding(target: str, wrapper: Wrapper) -> Iterator[None]:
    """Wrap a target for the length of a `with` block."""
    _wrappers[target].append(wrapper)
    try:
        yield
    finally:
        _wrappers[target].remove(wrapper)


def _path(target: str) -> str:
    """Return a target's full dotted name."""
    owner, member = target.split(".")
    return f"{private.path(owner)}.{member}"


def _call(wrappers: list[Wrapper], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function through its wrappers. The one that was added last is the outermost."""
    for wrapper in wrappers:
        function = functools.partial(wrapper, function)
    return function(*args, **kwargs)
