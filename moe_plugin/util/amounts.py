"""Amounts as people type them: a count of experts for each layer, a percentage, or a size."""

import contextlib
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self


@dataclass(frozen=True)
class Amount:
    """A number with its unit. A share is from 0 to 1."""

    value: Fraction
    unit: Literal["experts", "share", "bytes"]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the amount that a text gives. G, GB and GiB all mean 2^30 bytes, as in a GPU's specifications."""
        match = re.fullmatch(
            r"([0-9]{1,9}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*(?:(%)|([mgt])(?:i?b?))?", text.strip().lower()
        )
        if match:
            number = Fraction(match[1])
            percent = match[2]
            prefix = match[3]
            if prefix:
                return cls(number * 1024 ** (2 + "mgt".index(prefix)), "bytes")
            if percent and number <= 100:
                return cls(number / 100, "share")
            if not percent and number.denominator == 1:
                return cls(number, "experts")
        raise ValueError("expected a count for each layer, a share up to 100% or a size, such as 32, 25% or 12GiB")


def parse_ram_budget(setting: str, whole: str = "RAM", examples: str = "0, 64GiB or 40%") -> Amount | None:
    """Return the size or share that a setting gives, or None for "auto"."""
    if setting == "auto":
        return None
    try:
        amount = Amount.parse(setting)
        if amount.unit != "experts" or amount.value == 0:
            return amount
    except ValueError:
        pass
    raise ValueError(f"expected auto, a size or a share of {whole} up to 100%, such as {examples}")


def parse_size(name: str, text: str) -> int:
    """Return the bytes of a size that was given for the flag or variable of that name."""
    with contextlib.suppress(ValueError):
        amount = Amount.parse(text)
        if amount.unit == "bytes" or amount.value == 0:
            return int(amount.value)
    raise ValueError(f"{name} {text!r}: expected a size with its unit, such as 24GiB, 24G or 1.5TB")
