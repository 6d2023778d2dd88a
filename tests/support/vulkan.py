"""The validation layers, and a loader that lets a test make up devices, watch calls and fail them."""

import ctypes
import re
from collections import defaultdict
from ctypes import CFUNCTYPE, Structure, c_bool, c_char_p, c_int32, c_int64, c_uint32, c_uint64

from support.tools import ROOT, run

# The layers print to standard output.
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
WITHOUT_SHADER = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")

INTEGRATED, DISCRETE, SOFTWARE = 1, 2, 4
TIMEOUT, OUT_OF_DEVICE_MEMORY, DEVICE_LOST = 2, -2, -4
DEVICE_LOCAL = 1  # the type of memory that the host cannot map

_Hook = CFUNCTYPE(c_int32, c_char_p, c_uint64, c_uint64)


def complaints(output):
    return re.findall(r"Validation (?:Error|Warning|Performance Warning).*", output)


class Card(Structure):
    _fields_ = (("type", c_int32), ("version", c_uint32), ("has_addresses", c_bool))

    def __init__(self, type, minor_version=2, has_addresses=True):
        super().__init__(type, 1 << 22 | minor_version << 12, has_addresses)


class _Controls(Structure):
    _fields_ = (("hook", _Hook), ("count", c_int32), ("devices", Card * 8), ("budget", c_int64))


class Loader:
    """`calls` has the arguments of each watched call, by name. `answers` may have a function that gives its result."""

    def __init__(self, folder):
        self.path = str(folder / "loader.so")
        run("g++", "-std=c++20", "-shared", "-fPIC", ROOT / "tests/native/vulkan/loader.cpp", "-o", self.path, "-ldl")
        self.controls = _Controls.in_dll(ctypes.CDLL(self.path), "controls")
        self.controls.hook = self._hook = _Hook(self._called)
        self.reset()

    def reset(self):
        self.calls, self.answers, self.controls.budget = defaultdict(list), {}, 1 << 33
        self.show(Card(DISCRETE))

    def show(self, *cards):
        self.controls.count, self.controls.devices = len(cards), cards

    def _called(self, name, *arguments):
        self.calls[name.decode()].append(arguments)
        return self.answers.get(name.decode(), int)() or 0
