"""A forked child has its parent's objects and locks, but none of its threads."""

import gc
import os
import signal
import threading
import time

import pytest

from moe_plugin.jit import cache, loading
from support.oracle import random_layer
from support.processes import workers
from support.stores import Paged

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def status_of_child(function):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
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
