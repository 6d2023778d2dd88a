"""The plugin's lines under an engine's logging. Each case has a process of its own, since loggers are global."""

import re

import pytest

from support.tools import python

PROGRAM = """
import logging.config
from moe_plugin.util.log import log, log_through
log_through("engine")
log.info("before")
logging.config.dictConfig({{
    "version": 1,
    "formatters": {{"own": {{"format": "%(levelname)s %(asctime)s %(message)s", "datefmt": "%H:%M"}}}},
    "handlers": {{"own": {{"class": "logging.StreamHandler", "formatter": "own"}}}},
    "loggers": {{"engine": {{"handlers": ["own"], "level": "{level}", "propagate": False}}}},
}})
log_through("engine")
log.debug("a")
log.info("b")
log.warning("c")
"""
LINES = ["DEBUG TIME moe-plugin: a", "INFO TIME moe-plugin: b", "WARNING TIME moe-plugin: warning: c"]


@pytest.mark.parametrize(("level", "lines"), [("DEBUG", LINES), ("INFO", LINES[1:]), ("WARNING", LINES[2:])])
def test_each_line_comes_once_with_the_engines_format_and_level(level, lines):
    printed = python("-c", PROGRAM.format(level=level)).stderr
    assert re.sub(r"\d\d:\d\d", "TIME", printed).splitlines() == ["moe-plugin: before", *lines]
