"""One dense product, ours and ggml's. Calls go round many matrices, so that no cache holds them."""

from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Kind

from moe_plugin import Linear, Weight
from moe_plugin.core import reference
from moe_plugin.tools.bench.workload import Shape
from peers.ggml import Ggml, IkGgml
from peers.workload import DISTINCT, Call, Workload

FORMATS = ("q4_k", "q6_k", "q8_0")
SHAPES = {"dense": Shape(64, 1, 2048, 4096)}  # Qwen3-30B's q projection


class DenseWorkload(Workload):
    """Its matrices are the experts' up projections, and all tokens of a batch are routed to one of them."""

    matrices_of_a_route = 1

    def weight(self, index: int) -> Weight:
        return Weight(self.format, self.projections[1].data[index % DISTINCT, None])

    def batch(self, tokens: int) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]:
        x, _, weights = super().batch(tokens)
        return x, [torch.full((tokens, 1), index, dtype=torch.int32) for index in range(self.shape.experts)], weights

    def expected(self, token_counts: list[int], rows: int) -> dict[int, torch.Tensor]:
        values = reference.dequantize(self.weight(0), 0)
        return {tokens: self.batch(tokens)[0][:rows].double() @ values.T for tokens in token_counts}


class DensePlugin:
    def __init__(self, workload: DenseWorkload, threads: int, isa: str | None) -> None:
        weights = map(workload.weight, range(workload.shape.experts))
        # As an engine would call them. The peers are called below their own checks of arguments too.
        self._layers = [Linear(weight, threads=threads, isa=isa)._layer for weight in weights]
        self.kernel = self._layers[0].kernel

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        ids = torch.zeros(weights.shape, dtype=torch.int32)
        chosen = ids.numpy()
        last = [x]

        def run() -> None:
            last[0] = self._layers[chosen[0, 0]](x)

        return Call(ids, run, lambda: last[0])


class DenseGgml(Ggml):
    def __init__(self, workload: DenseWorkload, threads: int, library: Path, repack: bool) -> None:
        context = self._open(workload, threads, library, repack)
        shape = workload.shape
        kind, (_, blocks, _) = workload.as_gguf()
        sizes = shape.width, shape.intermediate
        self._weights = [self._ggml.new_tensor_2d(context, kind, *sizes) for _ in range(shape.experts)]
        self._allocate(context, repack)
        for index, tensor in enumerate(self._weights):
            matrix = blocks[index % DISTINCT]
            self._ggml.backend_tensor_set(tensor, matrix.data_ptr(), 0, matrix.nbytes)

    def _any_product(self, context: int) -> int:
        x = self._ggml.new_tensor_2d(context, Kind.F32, self._shape.width, 1)
        return self._ggml.mul_mat(context, self._weights[0], x)

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        ggml = self._ggml
        context = ggml.context()
        memory = ggml.backend_cpu_buffer_type()
        inputs = ggml.new_tensor_2d(context, Kind.F32, self._shape.width, len(x))
        ggml.backend_alloc_ctx_tensors_from_buft(context, memory)
        ggml.contents(inputs, torch.float32).copy_(x.flatten())
        allocator = ggml.gallocr_new(memory)  # which gives every graph the same memory for its output
        graphs = []
        for matrix in self._weights:
            graphs.append(ggml.new_graph_custom(context, 8, 0))
            out = ggml.mul_mat(context, matrix, inputs)
            ggml.build_forward_expand(graphs[-1], out)
            ggml.gallocr_alloc_graph(allocator, graphs[-1])
        ids = torch.zeros(weights.shape, dtype=torch.int32)
        chosen = ids.numpy()
        compute = ggml.backend_graph_compute
        return Call(
            ids,
            lambda: compute(self._backend, graphs[chosen[0, 0]]),
            lambda: ggml.contents(out, torch.float32).view(len(x), -1),
        )


class DenseIkGgml(DenseGgml, IkGgml):
    def __init__(self, workload: DenseWorkload, threads: int, library: Path, repack: bool) -> None:
        super().__init__(workload, threads, library, repack)
        if repack:
            self._repack()
