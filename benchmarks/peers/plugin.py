import torch

from moe_plugin import Experts
from peers.workload import Call, Workload


class Plugin:
    def __init__(self, workload: Workload, threads: int, precision: str, isa: str | None) -> None:
        layer = workload.definition()
        experts = Experts(gate=layer.gate, up=layer.up, down=layer.down, precision=precision, threads=threads, isa=isa)
        # As an engine calls it. The peers are called below their own checks of arguments too.
        self._layer, self.kernel = experts._layer, experts.kernel

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        ids, last = torch.zeros(weights.shape, dtype=torch.int32), [x]

        def run() -> None:
            last[0] = self._layer(x, ids, weights)

        return Call(ids, run, lambda: last[0])
