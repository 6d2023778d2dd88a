"""Living inside a torch program: compilation, devices, global state and threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from moe_plugin import Experts, Weight
from moe_plugin.backends.cpu import selection
from moe_plugin.backends.native import runtime as pool
from moe_plugin.host import cores, tiers
from moe_plugin.host.cores import process_cores
from moe_plugin.util.errors import PluginError
from support.oracle import random_layer, same_bits
from support.processes import in_fresh_process, workers


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_layer_and_batch(compiler):
    first, second = random_layer("int4"), random_layer("int4", seed=1)

    @torch.compile(fullgraph=True, dynamic=True, backend=compiler)
    def block(experts, x, ids, weights):
        return experts(2 * x, ids, weights) / 2

    for layer, tokens in ((first, 5), (second, 5), (second, 23)):
        experts, (x, ids, weights) = layer.experts(), layer.batch(tokens)
        assert same_bits(block(experts, x, ids, weights), experts(2 * x, ids, weights) / 2)


def test_the_op_passes_torchs_own_checks():
    layer = random_layer("int4")
    experts = layer.experts()
    torch.library.opcheck(torch.ops.moe_plugin.experts.default, (*layer.batch(3), experts._layer._handle_tensor))


def test_calling_the_op_directly_cannot_corrupt_memory():
    layer = random_layer("int4")
    experts, (x, ids, weights) = layer.experts(), layer.batch(3)
    handle = experts._layer._handle_tensor
    with pytest.raises((ValueError, RuntimeError), match="unsuitable tensors"):
        torch.ops.moe_plugin.experts(x[:, :32], ids, weights, handle)
    del experts
    with pytest.raises(RuntimeError, match="have been freed"):
        torch.ops.moe_plugin.experts(x, ids, weights, handle)


class MetaAsAccelerator(TorchDispatchMode):
    """Gives meta tensors values that only a copy can reach, as on a GPU."""

    def __init__(self):
        super().__init__()
        self.values = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is not torch.ops.aten._to_copy.default:
            return operation(*args, **kwargs or {})
        if args[0].is_meta:
            return self.values[args[0].untyped_storage()._cdata]
        moved = operation(*args, **kwargs)
        self.values[moved.untyped_storage()._cdata] = args[0]
        return moved


def test_tensors_on_another_device_are_copied_in_and_out():
    layer = random_layer("int4")
    experts, batch = layer.experts(), layer.batch(3)
    with MetaAsAccelerator():
        out = experts(*(tensor.to("meta") for tensor in batch))
        assert out.is_meta
        values = out.cpu()
    assert same_bits(values, experts(*batch))


@pytest.mark.parametrize("case", ["int4-zero", "fp8", "mxfp4", "iq2_xxs"])
def test_building_neither_needs_nor_changes_torchs_defaults(case):
    layer = random_layer(case, bias=True)
    batch, random_state = layer.batch(3), torch.get_rng_state()
    selection.first_sound_tier.cache_clear()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.inference_mode():
            experts = layer.experts()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert same_bits(experts(*batch), layer.experts()(*batch))


def test_calls_from_several_threads():
    def work(seed):
        layer = random_layer("int4", seed=seed)
        experts, batch = layer.experts(threads=1 + seed), layer.batch(1 + 5 * seed)
        first = experts(*batch)
        return all(same_bits(experts(*batch), first) for _ in range(200)) and layer.error(experts, *batch) < 2e-2

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(work, range(4)))


def test_all_layers_share_one_pool_which_sleeps_when_idle():
    layer = random_layer("int4")
    layer.experts(threads=4)(*layer.batch(9))
    before = workers()
    layer.experts(threads=3)(*layer.batch(9))
    assert workers() == before and len(before) >= 3
    while any((task / "stat").read_text().split()[2] != "S" for task in before):  # the test's timeout ends this
        time.sleep(0.01)


def test_the_callers_affinity_is_left_alone():
    before, layer = cores.os.sched_getaffinity(0), random_layer("int4")
    layer.experts()(*layer.batch(9))
    assert cores.os.sched_getaffinity(0) == before


def test_an_error_in_a_task_reaches_python_and_the_pool_lives_on():
    kernels = pool.tier_kernels(tiers.candidate_tiers()[0])
    with pytest.raises(PluginError, match="vector"):  # every task fails to allocate a row of negative length
        (api := pool.on_cores(process_cores())).moe_quantize(kernels, 4, api.Plane(), 0, 1000, -32, 4, None, None)
    layer = random_layer("int4")
    assert layer.error(layer.experts(threads=4), *layer.batch(9)) < 2e-2


class Wrapper(torch.Tensor):
    """Has a shape and no memory, as DTensor and the tensors of quantizing libraries do."""

    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise AssertionError(operation)


def resized(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


WITHOUT_STORAGE = {
    "wrapper": Wrapper,
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "zeros": lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype),
    "freed": lambda tensor: resized(tensor, 0),
    "cut": lambda tensor: resized(tensor.mT, tensor.nbytes - 1),
}


@pytest.mark.parametrize("kind", WITHOUT_STORAGE)
def test_a_weight_without_plain_storage_is_refused(kind):
    data, scale = torch.zeros(2, 32, 32, dtype=torch.int8), torch.ones(2, 32, 1)
    with pytest.raises(TypeError, match=r"int8 data: expected a (plain tensor|tensor with storage)"):
        Weight("int8", WITHOUT_STORAGE[kind](data.clone()), scale)
    with pytest.raises(TypeError, match=r"int8 scale\[1\]: expected a (plain tensor|tensor with storage)"):
        Weight("int8", data, [scale[0], WITHOUT_STORAGE[kind](scale[1].clone())])


@pytest.mark.parametrize("size", [0, 4095])
def test_storage_that_is_freed_after_the_weight_was_made(size):
    weight = Weight("bf16", data := torch.zeros(2, 32, 32, dtype=torch.bfloat16))
    resized(data, size)
    with pytest.raises(TypeError, match="up: expected a tensor with storage"):
        Experts(up=weight, down=weight, activation="relu2")


@pytest.mark.parametrize("name", ["x", "topk_ids", "topk_weights"])
def test_an_input_whose_storage_is_freed(name):
    layer = random_layer("int4")
    batch = dict(zip(("x", "topk_ids", "topk_weights"), layer.batch(3), strict=True))
    batch[name] = resized(batch[name].clone(), 0)
    with pytest.raises(TypeError, match=f"{name}: expected a tensor with storage"):
        layer.experts()(**batch)


def _on_torchs_threads(torch_threads):
    """Returns whether sharing threads keeps the bits, and how many workers of its own the pool then needs."""
    layer = random_layer("int4")
    experts = layer.experts(threads=3)
    batches = [layer.batch(tokens) for tokens in (1, 5, 70)]
    expected = [experts(*batch) for batch in batches]
    torch.set_num_threads(torch_threads)
    pool.on_cores.cache_clear()  # which ends the workers
    pool.share_torchs_threads(process_cores())
    agrees = all(same_bits(experts(*batch), out) for batch, out in zip(batches, expected, strict=True))
    return agrees, len(workers())


@pytest.mark.parametrize(("torch_threads", "is_shared"), [(1, False), (2, True), (5, True)])
def test_an_engines_threads_run_the_kernels_if_they_are_enough(torch_threads, is_shared):
    agrees, own_workers = in_fresh_process(_on_torchs_threads, torch_threads)
    assert agrees and (own_workers == 0) == is_shared
