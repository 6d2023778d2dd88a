"""The validation layers, and a loader that lets a test make up devices, watch calls and fail them."""

import ctypes
import dataclasses
import re
import shutil
from collections import defaultdict
from ctypes import CFUNCTYPE, Structure, c_bool, c_char_p, c_int32, c_int64, c_uint32, c_uint64

from moe_plugin.backends.vulkan import libraries
from moe_plugin.jit import cache
from support.tools import ROOT, run

# The layers print to standard output.
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
}
WITHOUT_SHADER = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
WITHOUT_SHADER += ("iq1_s_r1", "iq1_m_r1", "iq1_kt", "iq2_kt", "iq3_kt", "iq4_kt")

INTEGRATED, DISCRETE, SOFTWARE = 1, 2, 4
TIMEOUT, OUT_OF_DEVICE_MEMORY, DEVICE_LOST = 2, -2, -4
DEVICE_LOCAL = 1  # the type of memory that the host cannot map

# The format, a shader's file, and what to replace in it.
FAULTS = {
    "wrong high-bit index": ("q5_0", "decoders/gguf_legacy.glsl", "u32(header), quad, 1", "u32(header), 7 - quad, 1"),
    "swapped nibble planes": ("iq4_nl", "block.glsl", "quad / 4); }", "1 - quad / 4); }"),
    "swapped int4 nibbles": ("int4", "block.glsl", "quad % 2); }", "1 - quad % 2); }"),
    "output left unwritten": ("q8_0", "multiply.comp", "member >= group.w)", "member >= group.w || thread == 5)"),
}

_Hook = CFUNCTYPE(c_int32, c_char_p, c_uint64, c_uint64)


def complaints(output):
    return re.findall(r"Validation (?:Error|Warning|Performance Warning).*", output)


def with_fault(name, monkeypatch, folder):
    """Layers that are built from now on get shaders with one of the FAULTS."""
    _, file, old, new = FAULTS[name]
    with_edit(file, old, new, monkeypatch, folder)


def with_edit(file, old, new, monkeypatch, folder):
    """Codecs' shaders are compiled from an edited copy from now on, and stay out of the real cache."""
    path = shutil.copytree(libraries.SHADERS, folder / "shaders") / file
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))

    def faulty(codec, sound=libraries.codec_shader):
        return dataclasses.replace(sound(codec), sources=(str(folder / "shaders/multiply.comp"),))

    monkeypatch.setattr(libraries, "codec_shader", faulty)
    monkeypatch.setattr(
        cache,
        "_folder",
        lambda library, real=cache._folder: folder if str(folder) in library.sources[0] else real(library),
    )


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
