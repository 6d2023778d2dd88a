"""The vLLM adapter. `seam` and `worker_class` have its hooks, and `names` the private names that it uses."""

import logging
import os
import sys


def register() -> None:
    """Install the plugin's hooks. This is the entry point, which vLLM calls in each of its processes.

    vLLM only logs a plugin that fails to import and then serves without it, so nothing is imported before this runs.
    """
    try:
        from moe_plugin_vllm import seam

        seam.install()
    except Exception as error:
        has_flag = any(word.replace("_", "-").startswith("--moe-placement") for word in sys.argv)
        if has_flag or os.environ.get("MOE_PLUGIN_PLACEMENT"):
            raise
        logging.getLogger(__name__).warning(
            "moe-plugin is unavailable, which matters only with --moe-placement: %s", error
        )
