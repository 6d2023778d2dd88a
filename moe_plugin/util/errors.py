"""Failures that are not a bad argument. Every message names the cause and the remedy."""


class PluginError(RuntimeError):
    pass


class BuildError(PluginError):
    """A native library could not be compiled or loaded."""


class MachineError(BuildError):
    """The cause is neither the source nor the compiler, so any other library would fail alike."""


class OutOfMemoryError(PluginError, MemoryError):
    """The experts would not fit."""


class LostDeviceError(PluginError):
    """A GPU takes no more work from this process, so there is nothing to fall back to."""
