"""Chooses how a CUDA device runs each linear layer, by a check against float64 and a timing, and builds the layer."""

import dataclasses
import os
from collections.abc import Sequence

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.checks.matrix import MatrixCheck, MatrixChoice, fitted
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.cuda import check
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.linear import timing
from moe_plugin.backends.cuda.linear.layer import CudaLinear
from moe_plugin.backends.cuda.linear.sections import LinearLayout
from moe_plugin.backends.gpu.expanded_linear import ExpandedLinear
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.core.quantizing import SOURCE_FORMATS
from moe_plugin.core.weight import Weight
from moe_plugin.util.checks import check_choice
from moe_plugin.util.errors import BuildError, OutOfMemoryError, PluginError
from moe_plugin.util.log import format_bytes, log

_VARIABLE = "MOE_PLUGIN_DENSE_KERNEL"
_SETTINGS = ("auto", "packed", "torch", "expanded")
_UNTIMED_TOKENS = 64  # that our kernels take where they have not been timed
_EXPANDED = "dense layers in {} are expanded, which takes more VRAM"
_AFTER_A_FAULT = f"{_VARIABLE}=expanded"
_REMEDY = "point CUDACXX at another nvcc, and report it with the output of `moe-plugin doctor`"


class LinearChooser:
    """The linear layers of one GPU. It remembers what it has checked and timed."""

    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu = gpu
        self._checked: dict[object, int | None] = {}
        self._timed: dict[object, int | None] = {}
        self._warnings: set[str] = set()

    def keeps_packed(self, weights: Sequence[Weight], options: Options, in_ram: bool) -> bool:
        return self._most_tokens(weights, options, in_ram) is not None

    def build(self, weights: Sequence[Weight], options: Options, in_ram: bool) -> PackedLinear:
        gpu = self._gpu
        if gpu.is_capturing():
            raise PluginError("a linear layer cannot be built while a CUDA graph is being captured. Build it first.")
        most_tokens = self._most_tokens(weights, options, in_ram)
        if most_tokens is None:
            return ExpandedLinear(weights, _expanded_dtype(options), gpu.device)
        tier = tier_for_linear(weights, options)
        if in_ram:
            try:
                return CudaLinear(gpu, weights, tier, options, most_tokens, in_ram=True)
            except OutOfMemoryError:
                raise
            except PluginError as error:
                size = format_bytes(LinearLayout(gpu, weights, tier).nbytes)
                log.warning("the embedding takes %s of VRAM, since %s", size, error)
        return CudaLinear(gpu, weights, tier, options, most_tokens)

    def _most_tokens(self, weights: Sequence[Weight], options: Options, is_only_looked_up: bool) -> int | None:
        """Return the largest batch that our kernels are to multiply, or None if the layer must be expanded."""
        setting = os.environ.get(_VARIABLE) or "auto"
        check_choice(_VARIABLE, setting, _SETTINGS)
        if setting == "expanded":
            return None
        multiplies = setting != "torch" and not is_only_looked_up
        limits = []
        for choice, weight in {MatrixChoice.of_weight(weight, options): weight for weight in weights}.items():
            key = choice, multiplies
            if key not in self._checked:
                self._checked[key] = self._check(choice, weight, options, multiplies)
            limit = self._checked[key]
            if limit:
                limit = self._time(weight, options, limit) if setting == "auto" else min(limit, _UNTIMED_TOKENS)
            if limit is None:
                return None
            limits.append(limit)
        return min(limits)

    def _check(self, choice: MatrixChoice, like: Weight, options: Options, multiplies: bool) -> int | None:
        """Return the largest batch for which our kernels are right, or None if they cannot even decode."""
        gpu = self._gpu
        name = like._format.name
        sample = MatrixCheck(choice)

        kernel = f"{name}/{gpu.label}/{choice.precision}"

        def verify_products(most_tokens: int) -> None:
            layer.most_tokens = most_tokens
            sample.verify(lambda x: layer(x.to(gpu.device)).cpu(), kernel, _REMEDY)

        try:
            with check.failing_on_any_error(gpu, _AFTER_A_FAULT):
                tier = tier_for_linear([like], options)
                layer = CudaLinear(gpu, [sample.weight], tier, dataclasses.replace(options, poison=True), 0)
                sample.verify_rows(lambda ids, dtype: layer.rows(ids.to(gpu.device), dtype).cpu(), kernel, _REMEDY)
                verify_products(0)
        except (BuildError, FailedCheckError) as error:
            self._warn(_EXPANDED.format(name), error)
            return None
        if not multiplies:
            return 0

        passed = 0
        failure = None
        for most_tokens in (max(timing.BATCHES), gpu.reproducible_tokens):
            try:
                with check.failing_on_any_error(gpu, _AFTER_A_FAULT):
                    verify_products(most_tokens)
            except FailedCheckError as error:
                failure = error
            else:
                passed = most_tokens
                break
        if failure:
            batches = f"batches above {passed} tokens" if passed else "every batch"
            self._warn(f"dense layers in {name} are decoded for torch to multiply in {batches}", failure)
        return passed

    def _time(self, like: Weight, options: Options, checked_tokens: int) -> int | None:
        """Return the largest batch for which our kernels are the faster way, or None if 16 bits are faster still."""
        encoding = fitted(dataclasses.replace(like._encoding, has_bias=False), keeps_columns=False)
        key = encoding, options.precision, options.dtype, checked_tokens
        if key in self._timed:
            return self._timed[key]
        name = encoding.format.name
        try:
            found = timing.time_kernels(self._gpu, encoding, tier_for_linear([like], options), options, checked_tokens)
        except torch.OutOfMemoryError:
            log.info("%s has no room to time dense layers in %s", self._gpu.name, name)
            self._timed[key] = min(checked_tokens, _UNTIMED_TOKENS)
            return self._timed[key]
        if found.speed_up < 1 and name not in SOURCE_FORMATS:  # 16 bits stay as they are
            self._warn(
                _EXPANDED.format(name),
                f"packed they ran {found.speed_up:.2f} times as fast. {_VARIABLE}=packed keeps them packed.",
            )
            self._timed[key] = None
        else:
            log.info(
                "dense layers in %s decode %.1f times as fast as expanded ones, and torch multiplies batches above %d",
                name,
                found.speed_up,
                found.most_tokens,
            )
            self._timed[key] = found.most_tokens
        return self._timed[key]

    def _warn(self, consequence: str, cause: object) -> None:
        """Log a step down once, though each width of matrix has a check of its own."""
        if consequence not in self._warnings:
            self._warnings.add(consequence)
            log.warning("%s, since %s", consequence, cause)


def _expanded_dtype(options: Options) -> torch.dtype:
    return options.dtype or (torch.float32 if options.precision == "precise" else torch.bfloat16)
