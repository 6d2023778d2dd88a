"""The plugin's logger. Every line starts with `moe-plugin`."""

import logging
import sys

log = logging.getLogger("moe_plugin")


class _UnlessConfigured(logging.Handler):
    """Prints to stderr as long as no other handler is set up. Python would drop everything below a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(log.handlers) == 1 and not (log.parent and log.parent.hasHandlers()):
            print(self.format(record), file=sys.stderr, flush=True)


def _add_prefix(record: logging.LogRecord) -> bool:
    """Name the plugin, and the level of a problem, which SGLang's lines do not show."""
    level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    record.msg = f"moe-plugin: {level}{record.msg}"
    return True


log.addFilter(_add_prefix)
log.addHandler(_UnlessConfigured())
_has_users_level = log.level != logging.NOTSET
if not _has_users_level:
    log.setLevel(logging.INFO)


def log_through(engine: str) -> None:
    """Give the plugin's lines the level and the handlers of the engine's logger, which has that name.

    An engine may set up its logger only after it has read its options. Until then, the plugin prints as it does alone.
    """
    parent = logging.getLogger(engine)
    log.parent = parent
    log.disabled = False  # a configuration file disables the loggers that it does not name, but for their children
    if parent.hasHandlers() and log.level == logging.INFO and not _has_users_level:
        log.setLevel(logging.NOTSET)


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
