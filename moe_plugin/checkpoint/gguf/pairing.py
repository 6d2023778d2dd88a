"""Checks that a GGUF file was made from the model that it is served beside. A plan checks the same."""

import torch

from moe_plugin.checkpoint.gguf import counterparts as gguf_counterparts
from moe_plugin.checkpoint.gguf import original as gguf_original
from moe_plugin.checkpoint.gguf import samples as gguf_samples
from moe_plugin.checkpoint.gguf.comparison import ROUTER, Comparison, Difference
from moe_plugin.checkpoint.gguf.file import GgufError, GgufIndex
from moe_plugin.checkpoint.gguf.original import UnreadableError
from moe_plugin.checkpoint.gguf.samples import PLAIN_DTYPES, Sample, rms
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.util.log import log

# Quantization and fine-tuning leave a matrix pointing much the same way. Unrelated ones are orthogonal.
_LEAST_SIMILARITY = 0.3
RESCALED = "a quantizer has rescaled its channels, as AWQ and SmoothQuant do, and the file's experts lack those factors"
REMEDY = "Serve the checkpoint that the file was made from. Given by name, only its dense weights are downloaded."


class Pairing:
    """A worker's check of its model against the file, once the engine has read the checkpoint."""

    def __init__(self, file: GgufIndex, location: Location | None) -> None:
        self._file = file
        self._location = location
        self._agreeing: list[str] | None = None  # the file's tensors, once the checkpoint has been compared

    def check(self, layer: int, router: torch.Tensor | None, quantization: Quantization) -> None:
        """Raise unless the file belongs to the model. `router` is this layer's, as the engine has loaded it."""
        if self._agreeing is None:
            self._agreeing = self._compare_checkpoint(quantization)
        name = f"blk.{layer}.{ROUTER}.weight"
        tensor = self._file.tensors.get(name)
        if not tensor or name in self._agreeing or gguf_counterparts.is_folded(self._file.architecture, ROUTER):
            return
        if not self._file.can_decode(tensor):
            require_something_compared(self._file, self._agreeing)
            return
        if router is None or router.shape != tensor.shape or router.dtype not in PLAIN_DTYPES or router.is_meta:
            return
        in_file = gguf_samples.from_file(self._file, tensor, len(router))
        loaded = Sample(router.to("cpu", torch.float64))
        if not gguf_samples.agree(in_file, loaded):
            raise _refusal(self._file, self._model, [Difference(name, "the engine's router", in_file, loaded)])

    @property
    def _model(self) -> str:
        return self._location.name if self._location else "the model"

    def _compare_checkpoint(self, quantization: Quantization) -> list[str]:
        """Return the names of the file's tensors that agree with the checkpoint's, and log how far the check went."""
        if not self._location:
            return []
        try:
            agreeing = compare(self._file, self._location, quantization, may_fetch=False)
        except UnreadableError as error:
            log.warning(
                "only the routers of the GGUF file %s can be compared with %s, since that %s. Make sure that the file "
                "was made from this very model",
                self._file.name,
                self._model,
                error,
            )
            return []
        if agreeing:
            log.info("the GGUF file agrees with %s in all %d tensors that were compared", self._model, len(agreeing))
        else:
            log.warning(
                "the GGUF file %s has no tensor that can be compared with %s. Make sure that it was made from this "
                "very model",
                self._file.name,
                self._model,
            )
        return agreeing


def compare(file: GgufIndex, location: Location, quantization: Quantization, may_fetch: bool) -> list[str]:
    """Return the names of the file's tensors that agree with the checkpoint's, and raise if any does not."""
    findings = Comparison(file, gguf_original.find(location, may_fetch), quantization).run()
    if findings.differences:
        raise _refusal(file, location.name, findings.differences)
    return findings.agreeing


def require_something_compared(file: GgufIndex, agreeing: list[str]) -> None:
    """Raise if no tensor has been found to agree, and a router of the file cannot be read either."""
    routers = (tensor for name, tensor in file.tensors.items() if name.endswith(f".{ROUTER}.weight"))
    unreadable = next((router for router in routers if not file.can_decode(router)), None)
    if unreadable and not agreeing:
        raise file.error(
            f"holds {unreadable.entry.name} as {unreadable.type_name}, which cannot be read, and nothing else tells it "
            "from another model's file. Choose another quantization."
        )


def _refusal(file: GgufIndex, model: str, differences: list[Difference]) -> GgufError:
    """Return the error for a file that differs from the model, with the likeliest cause."""
    router = next((difference for difference in differences if difference.is_router), None)
    shown = router or differences[0]
    subject = f"the router of {shown.name.removesuffix(f'.{ROUTER}.weight')}" if router else shown.name
    in_file = shown.in_file.values
    in_original = shown.in_original.values
    if not in_file.isfinite().all():
        return file.error(f"has NaN or infinity in {shown.name}, where {model} has none. Choose another file.")
    share = rms(in_file - in_original) / max(rms(in_file), rms(in_original))
    finding = f"{subject} differs from {shown.original_name} by {100 * share:.3g}%, which rounding does not explain"
    if router and _differs_by_column_factors(router):
        return file.error(f"was not made from {model}: {finding}. In that checkpoint, {RESCALED}. {REMEDY}")
    if in_file.dim() == 2 and torch.cosine_similarity(in_file.flatten(), in_original.flatten(), 0) < _LEAST_SIMILARITY:
        cause = f"{subject} is unrelated to that of {model}"
    else:
        cause = f"{finding}. So {model} is another fine-tune or revision, or was changed by a quantizer such as AWQ"
    return file.error(f"is another model's file, {file.description}: {cause}. {REMEDY}")


def _differs_by_column_factors(difference: Difference) -> bool:
    """Return whether a factor for each column explains nearly all of the difference between two matrices."""
    in_file = difference.in_file.values
    in_original = difference.in_original.values
    factors = ((in_file * in_original).sum(0) / in_original.square().sum(0)).nan_to_num(1)
    return bool((factors > 0).all()) and rms(in_file - factors * in_original) < rms(in_file - in_original) / 3
