"""These tests need an engine. Those in `vllm` and `sglang` are for that engine alone, and the others are for both."""

from support.tools import ENGINE

collect_ignore = [name for name in ("vllm", "sglang") if name != ENGINE]
