"""llama.cpp's ggml and ik_llama.cpp's, each with the graph that its engine builds for a layer of experts."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Kind

from peers.workload import Call, UnsupportedError, Workload

_QUIET = ctypes.CFUNCTYPE(None)(lambda: None)


class _Library:
    """ggml's functions, without their prefix. All those used here take and return only words."""

    def __init__(self, path: Path) -> None:
        self.native = ctypes.CDLL(str(path))

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.native, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return lambda *words: function(*(ctypes.c_int64(word) if isinstance(word, int) else word for word in words))

    def context(self) -> int:
        class Parameters(ctypes.Structure):
            _fields_ = (("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("only_metadata", ctypes.c_bool))

        return self.init(Parameters(1 << 22, None, True))

    def contents(self, tensor: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_char * self.nbytes(tensor)).from_address(self.get_data(tensor)), dtype=dtype)


class Ggml:
    def __init__(self, workload: Workload, threads: int, library: Path, repack: bool) -> None:
        context = self._open(workload, threads, library, repack)
        ggml = self._ggml
        shape = workload.shape
        kind, blocks = workload.as_gguf()
        sizes = (shape.width, shape.intermediate)
        self._weights = [
            ggml.new_tensor_3d(context, kind, *size, shape.experts) for size in (sizes, sizes, sizes[::-1])
        ]
        self._allocate(context, repack)
        for tensor, distinct in zip(self._weights, blocks, strict=True):
            bank = workload.copies(distinct)
            ggml.backend_tensor_set(tensor, bank.data_ptr(), 0, bank.nbytes)

    def _open(self, workload: Workload, threads: int, library: Path, repack: bool) -> int:
        """Load the library, and return a context for the weights."""
        self._ggml = _Library(library)
        self._shape = workload.shape
        self.kernel = "repacked" if repack else "plain"
        context = self._ggml.context()
        self._backend = self._ggml.backend_cpu_init()
        self._ggml.backend_cpu_set_n_threads(self._backend, threads)
        return context

    def _allocate(self, context: int, repack: bool) -> None:
        ggml = self._ggml
        if not repack:
            ggml.backend_alloc_ctx_tensors_from_buft(context, ggml.backend_cpu_buffer_type())
            return
        ggml.log_set(_QUIET, 0)
        registry = ggml.backend_cpu_reg()
        device = ggml.backend_reg_dev_get(registry, 0)
        address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64)(address)(device)
        ggml.backend_alloc_ctx_tensors_from_buft(context, extras[bool(extras[1])])  # after AMX's, where there is one
        if not ggml.backend_dev_supports_op(device, self._any_product(context)) & 0xFF:
            raise UnsupportedError

    def _any_product(self, context: int) -> int:
        x, ids, _ = self._inputs(context, 1)
        return self._ggml.mul_mat_id(context, self._weights[0], x, ids)

    def _inputs(self, context: int, tokens: int) -> tuple[int, int, int]:
        new, shape = functools.partial(self._ggml.new_tensor_3d, context), self._shape
        return (
            new(Kind.F32, shape.width, 1, tokens),
            new(Kind.I32, shape.top_k, tokens, 1),
            new(Kind.F32, 1, shape.top_k, tokens),
        )

    def _layer(self, context: int, graph: int, x: int, ids: int, weights: int, tokens: int) -> int:
        ggml, (gate, up, down), width, top_k = self._ggml, self._weights, self._shape.width, self._shape.top_k
        hidden = ggml.swiglu_split(context, *(ggml.mul_mat_id(context, bank, x, ids) for bank in (gate, up)))
        routes = ggml.mul(context, ggml.mul_mat_id(context, down, hidden, ids), weights)
        slots = [ggml.view_2d(context, routes, width, tokens, 4 * width * top_k, 4 * width * k) for k in range(top_k)]
        for slot in slots:  # side by side in the graph, which lets ggml fuse the additions
            ggml.build_forward_expand(graph, slot)
        return functools.reduce(functools.partial(ggml.add, context), slots)

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call:
        ggml = self._ggml
        context, memory = ggml.context(), ggml.backend_cpu_buffer_type()
        own_x, ids, own_weights = self._inputs(context, len(x))
        ggml.backend_alloc_ctx_tensors_from_buft(context, memory)
        ggml.contents(own_x, torch.float32).copy_(x.flatten())
        ggml.contents(own_weights, torch.float32).copy_(weights.flatten())
        graph = ggml.new_graph(context)
        out = self._layer(context, graph, own_x, ids, own_weights, len(x))
        ggml.set_output(out)
        ggml.build_forward_expand(graph, out)
        ggml.gallocr_alloc_graph(ggml.gallocr_new(memory), graph)
        return Call(
            ggml.contents(ids, torch.int32).view(weights.shape),
            functools.partial(ggml.backend_graph_compute, self._backend, graph),
            lambda: ggml.contents(out, torch.float32).view(x.shape),
        )


class IkGgml(Ggml):
    """It fuses more operations, and repacks a tensor in place, which changes the tensor's type."""

    @staticmethod
    def require(library: Path) -> None:
        try:
            ctypes.CDLL(str(library))["iqk_repack_tensor"]
        except (OSError, AttributeError) as error:
            raise ValueError(f"--ik-ggml: expected ik_llama.cpp's libggml.so ({error})") from None

    def __init__(self, workload: Workload, threads: int, library: Path, repack: bool) -> None:
        if workload.format == "nvfp4" or (repack and workload.format == "bf16"):
            raise UnsupportedError
        super().__init__(workload, threads, library, repack)
        if repack:
            self._repack()

    def _repack(self) -> None:
        for tensor in self._weights:
            before = ctypes.c_int.from_address(tensor).value
            self._ggml.native.iqk_repack_tensor(ctypes.c_void_p(tensor))
            if ctypes.c_int.from_address(tensor).value == before:
                raise UnsupportedError

    def _allocate(self, context: int, repack: bool) -> None:
        super()._allocate(context, repack=False)

    def _layer(self, context: int, graph: int, x: int, ids: int, weights: int, tokens: int) -> int:
        ggml, (gate, up, down) = self._ggml, self._weights
        silu = next(op for op in range(16) if ctypes.string_at(ggml.unary_op_name(op)) == b"SILU")
        hidden = ggml.moe_up_gate(context, up, gate, x, ids, silu)
        return ggml.mul_multi_add(context, ggml.mul_mat_id(context, down, hidden, ids), weights)
