"""Argument checks whose messages all read alike: the name, what was expected, what came."""

from collections.abc import Collection, Iterable

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def listed(choices: Iterable[object]) -> str:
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


def shape_error(name: str, expected: object, got: Iterable[int], hint: str = "") -> ValueError:
    return ValueError(f"{name}: expected shape {expected}, got {list(got)}{hint}")


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
