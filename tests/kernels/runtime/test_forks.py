"""A forked child has its parent's objects and locks, but none of its threads."""

import gc
import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from moe_plugin import Experts, Weight
from moe_plugin.backends.gpu import ops
from moe_plugin.host.cores import default_threads
from moe_plugin.jit import cache, loading
from support.oracle import random_layer
from support.processes import workers
from support.serving.stores import Paged

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def status_of_child(function):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        torch.set_num_threads(1)  # or torch's own operations wait for the parent's OpenMP threads
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_calls_after_a_fork():
    layer = random_layer("int4")
    experts, batch = layer.experts(threads=3), layer.batch(9)
    expected = experts(*batch).numpy().tobytes()

    def child():
        assert experts(*batch).numpy().tobytes() == expected
        assert len(workers()) >= 2

    assert status_of_child(child) == 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is no narrower mask")
@pytest.mark.parametrize("is_inherited", [True, False])
def test_a_child_that_narrows_its_mask_keeps_workers_within_it(is_inherited):
    layer, mask = random_layer("int4"), {min(os.sched_getaffinity(0))}
    inherited, batch = layer.experts(), layer.batch(9)
    expected = inherited(*batch).numpy().tobytes()

    def child():
        os.sched_setaffinity(0, mask)
        experts = inherited if is_inherited else layer.experts(threads=2)
        assert experts(*batch).numpy().tobytes() == expected
        assert all(os.sched_getaffinity(int(task.name)) == mask for task in workers())
        assert default_threads() == 1

    assert status_of_child(child) == 0


def test_a_layer_that_a_child_builds_has_no_handle_of_its_parents(tmp_path):
    layer = random_layer("int4")
    layer.experts()
    handle = tmp_path / "handle"
    assert status_of_child(lambda: handle.write_text(str(int(layer.experts()._layer._handle_tensor)))) == 0
    own = layer.experts()  # the next in this process, as that one was in the child
    assert int(own._layer._handle_tensor) != int(handle.read_text())
    with pytest.raises(RuntimeError, match="belong to another process"):
        torch.ops.moe_plugin.experts(*layer.batch(3), torch.tensor([int(handle.read_text())]))


def test_a_gpus_handles_do_not_repeat_either(tmp_path):
    handle, layer = tmp_path / "handle", torch.nn.Identity()
    assert status_of_child(lambda: handle.write_text(str(int(ops.register(layer))))) == 0
    ops.register(layer)
    with pytest.raises(RuntimeError, match="belong to another process"):
        ops.experts(*random_layer("int4").batch(3), torch.tensor([int(handle.read_text())]))


def test_a_limit_on_address_space_is_a_memory_error():
    small, large = (Weight("bf16", torch.zeros(1, 1, 1024).bfloat16().expand(n, 1024, 1024)) for n in (1, 64))
    Experts(gate=small, up=small, down=small)

    def child():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
        with pytest.raises(MemoryError, match="ulimit -v"):
            Experts(gate=large, up=large, down=large)

    assert status_of_child(child) == 0


def test_a_child_can_drop_layers_whose_threads_read_the_store(tmp_path):
    layer = random_layer("int4")
    held = [Paged([layer], tmp_path, slots=2)]
    held[0].layers[0](*layer.batch(3))
    assert status_of_child(lambda: (held.clear(), gc.collect())) == 0


def test_a_fork_while_another_thread_compiles(monkeypatch):
    layer, has_begun = random_layer("int4"), threading.Event()
    layer.experts()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "provide", lambda _: (has_begun.set(), time.sleep(0.5), ["libc.so.6"])[-1])
        (compiling := threading.Thread(target=loading.load, args=([cache.Library("slow", (), ())],))).start()
        has_begun.wait()
    assert status_of_child(layer.experts) == 0
    compiling.join()
