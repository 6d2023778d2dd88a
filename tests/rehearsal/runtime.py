"""The emulated CUDA runtime, made hollow: it allocates, orders and captures, but runs no kernel and makes no copy."""

import ctypes
import functools


class Runtime:
    """Its threads would not survive a fork, so it starts when it is first used."""

    def __init__(self, card):
        self._card = card

    @functools.cached_property
    def gpu(self):
        from support.devices.emulated_gpu import emulated_gpu

        gpu = emulated_gpu()
        gpu.controls.is_hollow, self._card.emulator = True, gpu.controls
        self._stream = gpu.stream()
        return gpu

    def stream(self):
        return self.gpu and self._stream.value

    def synchronize(self):
        self.gpu.synchronize()

    def begin_capture(self):
        self.gpu._cuda.emulated_begin_capture(self._stream)

    def end_capture(self):
        """Returns what replays the graph."""
        graph, cuda = ctypes.c_void_p(), self.gpu._cuda
        if cuda.emulated_end_capture(self._stream, ctypes.byref(graph)):
            raise RuntimeError("the plugin made a CUDA call that is not allowed while a graph is being captured")
        return functools.partial(cuda.emulated_replay, graph, self._stream)
