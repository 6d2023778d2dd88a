"""The plugin's logger. Every line starts with `moe-plugin`."""

import logging
import sys

log = logging.getLogger("moe_plugin")


class _UnlessConfigured(logging.Handler):
    """Prints to stderr as long as no other handler is set up.

    Engines set up only their own loggers, and Python would otherwise drop everything below a warning.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr, flush=True)


def _add_prefix(record: logging.LogRecord) -> bool:
    level = "warning: " if record.levelno == logging.WARNING else ""
    record.msg = f"moe-plugin: {level}{record.msg}"
    return True


log.addFilter(_add_prefix)
log.addHandler(_UnlessConfigured())
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
