"""An SGLang plugin for machines with no GPU. It is not part of the installed moe-plugin."""

import functools
import os
from typing import Any

_PLAIN_TORCH = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_overlap_schedule": True,
    "sleep_on_idle": True,
}


def use_plain_torch() -> None:
    """The entry point. It gives the options that need a GPU or AMX other defaults."""
    from sglang.srt.configs import update_config
    from sglang.srt.server_args import ServerArgs

    stock_resolve, stock_padding = ServerArgs.resolve_once, update_config.get_moe_padding_size
    # On a CPU, SGLang pads only to square blocks, and MXFP8's are one row high.
    update_config.get_moe_padding_size = lambda block: stock_padding(block and block[-1:])

    def resolve_once(self: Any) -> None:
        if not getattr(self, "_resolution_finished", False):
            for name, value in _PLAIN_TORCH.items():
                setattr(self, name, getattr(self, name) or value)
            if self.enable_lora or self.lora_paths:
                self.lora_backend = "torch_native"
            # Several ranks must each name their cores, though only the AMX build binds to them.
            ranks = self.tp_size * self.pp_size * self.dp_size
            os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", "|".join("0" * ranks))
        stock_resolve(self)

    ServerArgs.resolve_once = resolve_once
    _pin_nothing_for_lora()


def _pin_nothing_for_lora() -> None:
    """SGLang's LoRA in plain torch pins its tables, which takes a GPU's driver."""
    import torch
    from sglang.srt.lora.lora_manager import LoRAManager

    class Unpinned(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is torch.Tensor.pin_memory:
                return args[0]
            return function(*args, **{key: value for key, value in (kwargs or {}).items() if key != "pin_memory"})

    def unpinned(stock: Any) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            with Unpinned():
                return stock(*args, **kwargs)

        return functools.wraps(stock)(method)

    for name in ("init_state", "prepare_lora_batch"):
        setattr(LoRAManager, name, unpinned(getattr(LoRAManager, name)))
