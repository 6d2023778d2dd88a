"""Failures that are not a bad argument. Every message names the cause and the remedy."""


class PluginError(RuntimeError):
    """The base of the plugin's own errors."""


class BuildError(PluginError):
    """A native library could not be compiled or loaded."""


class MachineError(BuildError):
    """A build failed because of the machine, not the source or the compiler, so any other would fail too."""


class OutOfMemoryError(PluginError, MemoryError):
    """The experts would not fit."""


class LostDeviceError(PluginError):
    """A GPU takes no more work from this process, so there is nothing to fall back to."""
