import torch

from moe_plugin import Experts
from peers.workload import Call, Workload


class Plugin:
    def __init__(self, workload: Workload, threads: int, precision: str, isa: str | None) -> None:
        layer = workload.definition()
        self._experts = Experts(
            gate=layer.gate, up=layer.up, down=layer.down, precision=precision, threads=threads, isa=isa
        )
        self.kernel = self._experts.kernel

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        ids, last = torch.zeros(weights.shape, dtype=torch.int32), [x]

        def run() -> None:
            last[0] = self._experts(x, ids, weights)

        return Call(ids, run, lambda: last[0])
