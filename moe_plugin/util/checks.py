"""Argument checks whose messages all read alike: the name, what was expected, what came."""

from collections.abc import Collection, Iterable

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def listed(choices: Iterable[object]) -> str:
    """Return the choices as a phrase, such as "a, b or c"."""
    *others, last = (str(choice).removeprefix("torch.") for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}: expected {listed(choices)}, got {value!r}")


def check_tensor(name: str, value: object, dtypes: Collection[torch.dtype]) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {listed(dtypes)}, got {listed([value.dtype])}")
    return value


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Raise unless a tensor holds its elements at its address, which is where native code reads them."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_nested:
        kind = "nested tensor" if tensor.is_nested else type(tensor).__name__
        raise TypeError(f"{name}: expected a plain tensor, got a {kind}; pass the tensor that holds its values")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name}: expected dense tensors, got {tensor.layout}")
    if tensor.is_meta or not tensor.numel():
        return
    try:
        has_address = tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:  # inside vmap, say
        has_address = False
    if not has_address:
        raise TypeError(f"{name}: expected a tensor with storage, got one whose storage is freed or was never there")
    check_extent(name, tensor)


def check_extent(name: str, tensor: torch.Tensor) -> None:
    """Raise if a tensor's storage is too small for its shape, as after FSDP or an offloader has resized it."""
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span and (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
        raise TypeError(f"{name}: expected a tensor with storage, got one whose storage is freed or cut short")


def shape_error(name: str, expected: object, got: Iterable[int], hint: str = "") -> ValueError:
    return ValueError(f"{name}: expected shape {expected}, got {list(got)}{hint}")


def is_count(value: object) -> bool:
    """Return whether a value is a positive integer."""
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
