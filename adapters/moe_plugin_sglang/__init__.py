"""The SGLang adapter. SGLang reaches it in `seam`, through `hooks`. `names` has the private names that it uses."""

import logging
import os


def register() -> None:
    """Install the plugin's hooks. This is the entry point, which SGLang calls in each of its processes.

    SGLang only logs a plugin's exception and then serves without it. Our flags would be rejected as unknown, but
    nothing would notice the variable, so it takes a SystemExit.
    """
    try:
        from moe_plugin_sglang import seam

        seam.install()
    except Exception as error:
        if os.environ.get("MOE_PLUGIN_PLACEMENT"):
            raise SystemExit(f"moe-plugin is unavailable, and MOE_PLUGIN_PLACEMENT asks for it: {error}") from error
        logging.getLogger(__name__).warning("moe-plugin is unavailable, so its flags are unknown: %s", error)
