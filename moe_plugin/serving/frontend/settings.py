"""The server's settings. Flags and environment variables are both generated from this one model."""

import argparse
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from moe_plugin.backends import registry
from moe_plugin.backends.base import Options
from moe_plugin.checkpoint.gguf import source as gguf_source
from moe_plugin.host.cores import MAX_THREADS
from moe_plugin.host.tiers import TIERS
from moe_plugin.util.amounts import Amount, parse_ram_budget
from moe_plugin.util.checks import listed
from moe_plugin.util.errors import PluginError
from moe_plugin.util.paths import absolute_path

EXPAND = "expand"  # the value of --moe-dense that keeps the plugin's kernels away from dense layers


class Settings(BaseSettings):
    """The values of the `--moe-*` flags, or else of their variables."""

    model_config = SettingsConfigDict(env_prefix="MOE_PLUGIN_", env_ignore_empty=True, extra="forbid", frozen=True)

    placement: Literal["cpu", "gpu", "hybrid"] | None = Field(
        None, description="Where routed experts run. Without this flag the plugin changes nothing."
    )
    device: str = Field(
        registry.ENGINES_GPU,
        description="The GPU that holds experts: cuda (the engine's own, and the default), vulkan or vulkan:N.",
    )
    gpu_experts: str = Field(
        "auto",
        coerce_numbers_to_str=True,
        description="With hybrid placement, how many experts the GPU holds: auto (the default), a count for each "
        "layer, 25% or 12GiB.",
    )
    adapt: Literal["on", "off"] = Field(
        "on",
        description="With hybrid placement, move the busiest experts to the GPU while serving (the default). With off, "
        "outputs are reproducible and the GPU's experts take no RAM.",
    )
    quantize: Literal["int8", "int4"] | None = Field(None, description="Quantize 16-bit experts while loading.")
    dense: Literal["int8", "int6", "int4", "expand"] | None = Field(
        None,
        description="Quantize the 16-bit dense layers and the head while loading, and run them on the plugin's "
        "kernels. Or expand a GGUF file's to 16 bits, and leave their products to torch.",
    )
    gguf: str | None = Field(
        None,
        description="Take the weights from this GGUF file, or from the parts that it is one of: a path, or a name on "
        "Hugging Face such as OWNER/REPO[@REVISION]:Q4_K_M. The model must be the one that the file was made from. "
        "Only what the file lacks is then downloaded.",
    )
    recode: Literal["auto", "on", "off"] = Field(
        "auto",
        description="Hold GGUF's iq1 to iq3 experts in up to 55% more memory, without loss, to decode them sooner. By "
        "default, only where no GPU takes part, RAM has room, and a short measurement shows a gain.",
    )
    store: Path | None = Field(
        None,
        description="Keep packed experts in this folder. Later starts then pack nothing, and experts need not all "
        "fit in RAM.",
    )
    ram: str = Field(
        "auto",
        coerce_numbers_to_str=True,
        description="With --moe-store, the RAM that experts may take in all workers on a host: auto (the default), "
        "48GiB, or 25% of the experts. The rest are read from the store when they are needed.",
    )
    precision: Literal["fast", "precise"] = Field(
        "fast", description="Round the inputs of quantized experts to 8 bits (fast, the default) or about 15."
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=MAX_THREADS,
        description="Threads in each worker. By default, its share of the physical cores, with a CPU left for CUDA.",
    )
    isa: str | None = Field(None, description=f"Instruction set tier: {', '.join(TIERS)}. By default, the CPU's best.")
    pin: str = Field(
        "auto",
        coerce_numbers_to_str=True,
        description="On CUDA, how much of the CPU's experts all workers on a host may pin, so that long prompts reach "
        "the GPU sooner: auto (the default), 64GiB, 40% of RAM, or 0.",
    )
    hand_off: Literal["auto", "memory", "host-functions"] = Field(
        "auto",
        description="On CUDA, how the GPU calls the CPU and waits for it: with stream memory operations or with host "
        "functions, which are slower. By default, the first that works.",
    )
    prefill_kernel: Literal["auto", "pipelined", "plain"] = Field(
        "auto",
        description="On CUDA, the kernel for more than 16 tokens. By default the pipelined one, or the slower plain "
        "one if that fails its check at start.",
    )

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, value: str) -> str:
        others = [name for name in registry.GPUS if name != registry.ENGINES_GPU]  # the engine chooses its own index
        if value != registry.ENGINES_GPU and not re.fullmatch(rf"({'|'.join(others)})(:\d+)?", value):
            raise ValueError(f"expected {listed([*registry.GPUS, *(f'{name}:N' for name in others)])}")
        return value

    @field_validator("gpu_experts")
    @classmethod
    def _is_an_amount(cls, value: str) -> str:
        if value != "auto":
            Amount.parse(value)
        return value

    @field_validator("pin")
    @classmethod
    def _is_a_budget(cls, value: str) -> str:
        parse_ram_budget(value)
        return value

    @field_validator("ram")
    @classmethod
    def _is_a_budget_for_experts(cls, value: str) -> str:
        parse_ram_budget(value, "the experts", "48GiB or 25%")
        return value

    @field_validator("store", mode="before")
    @classmethod
    def _is_named(cls, value: object) -> object:
        if value == "":  # which would be the current folder
            raise ValueError("expected a folder")
        return value

    @field_validator("gguf", mode="before")
    @classmethod
    def _names_a_file(cls, value: object) -> object:
        if value == "":
            raise ValueError("expected a file, or a name such as OWNER/REPO:Q4_K_M")
        return gguf_source.portable(str(value)) if isinstance(value, str | Path) else value

    @field_validator("store")
    @classmethod
    def _holds_in_any_process(cls, value: Path | None) -> Path | None:
        return absolute_path(value) if value else None

    @field_validator("isa")
    @classmethod
    def _is_a_tier(cls, value: str | None) -> str | None:
        if value is not None and value not in TIERS:
            raise ValueError(f"expected one of {', '.join(TIERS)}")
        return value

    @property
    def adapts(self) -> bool:
        return self.placement == "hybrid" and self.adapt == "on"

    @property
    def uses_engines_gpu(self) -> bool:
        return self.device == registry.ENGINES_GPU

    @property
    def option_forcing_gpu_kernels(self) -> str | None:
        """The option, if any, with which the user has asked for the GPU to multiply experts."""
        if self.placement == "gpu":
            return "--moe-placement gpu"
        if self.gpu_experts != "auto" and Amount.parse(self.gpu_experts).value:
            return f"--moe-gpu-experts {self.gpu_experts}"
        return None if self.prefill_kernel == "auto" else f"--moe-prefill-kernel {self.prefill_kernel}"

    def require_none_forcing_the_gpu(self, error: PluginError) -> None:
        """Raise the GPU's failure if an option rules out serving without it."""
        hand_off = None if self.hand_off == "auto" else f"--moe-hand-off {self.hand_off}"
        option = self.option_forcing_gpu_kernels or hand_off
        if option:
            remedy = "use --moe-placement hybrid" if self.placement == "gpu" else f"drop {option}"
            raise type(error)(f"moe-plugin: {error} Or, to serve in a slower way, {remedy}.") from error

    def options(self, **others: Any) -> Options:
        """Return the options for building a layer with these settings."""
        of_the_gpu = self.model_dump(include={"hand_off", "pin", "prefill_kernel"})
        return Options(self.precision, self.isa, self.threads, **of_the_gpu, **others)

    @staticmethod
    def flag(field: str) -> str:
        """Return the name of a field's flag."""
        return f"--moe-{field.replace('_', '-')}"

    @classmethod
    def variable(cls, field: str) -> str:
        """Return the name of a field's environment variable."""
        return f"{cls.model_config['env_prefix']}{field.upper()}"

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Return the settings from `given`, and otherwise from the environment.

        An error names the flag or variable at fault.
        """
        try:
            return cls(**given)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                field = str(problem["loc"][0])
                reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
                if problem["type"] == "extra_forbidden":
                    reason = f"no such setting; there are {', '.join(cls.model_fields)}"
                name = cls.flag(field) if field in given else cls.variable(field)
                problems.append(f"{name} {problem['input']!r}: {reason}")
            raise ValueError("moe-plugin: " + "; ".join(problems)) from None

    @classmethod
    def resolve(cls, given: Mapping[str, Any]) -> Self | None:
        """Return the settings, once they are known to go together, or None if the plugin was not asked for.

        In that case, not even a bad variable stops the engine.
        """
        if not given and not os.environ.get(cls.variable("placement")):
            return None
        settings = cls.parse(given)
        if settings.placement is None:
            raise ValueError(
                f"moe-plugin: {cls.flag(next(iter(given)))} does nothing without --moe-placement; add that"
            )
        if settings.placement != "hybrid" and settings.gpu_experts != "auto":
            raise ValueError(
                f"moe-plugin: --moe-gpu-experts does nothing with --moe-placement {settings.placement}; use hybrid"
            )
        if settings.placement == "cpu" and not settings.uses_engines_gpu:
            raise ValueError("moe-plugin: --moe-device does nothing with --moe-placement cpu; use hybrid or gpu")
        if settings.ram != "auto" and not settings.store:
            raise ValueError("moe-plugin: --moe-ram needs a place for the experts beyond it; add --moe-store DIR")
        if settings.recode == "on" and settings.store:
            raise ValueError("moe-plugin: --moe-recode on takes more RAM, and --moe-store is for too little; drop one")
        if settings.recode == "on" and not settings.uses_engines_gpu:
            raise ValueError(f"moe-plugin: --moe-recode on has no kernels for --moe-device {settings.device}; drop one")
        return settings

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("moe-plugin", "Run routed experts on the CPU, the GPU or both.")
        for name, field in cls.model_fields.items():
            choices = _literal_values(field.annotation)
            group.add_argument(
                cls.flag(name),
                metavar=f"{{{','.join(choices)}}}" if choices else name.upper(),
                help=f"{field.description} Also {cls.variable(name)}.".replace("%", "%%"),
            )

    @classmethod
    def given_flags(cls, arguments: argparse.Namespace) -> dict[str, Any]:
        """Return the values of the flags that were given, by field."""
        values = {name: getattr(arguments, f"moe_{name}", None) for name in cls.model_fields}
        return {name: value for name, value in values.items() if value is not None}


def _literal_values(annotation: object) -> list[str]:
    """Return the strings in any `Literal` within a type annotation."""
    if isinstance(annotation, str):
        return [annotation]
    return [value for argument in get_args(annotation) for value in _literal_values(argument)]
