"""Failures that are not a bad argument. Every message names the cause and the remedy."""


class PluginError(RuntimeError):
    pass


class BuildError(PluginError):
    """A native library could not be compiled or loaded."""


class OutOfMemoryError(PluginError, MemoryError):
    """The experts would not fit."""
