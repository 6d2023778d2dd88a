"""Reads the commands, links and anchors of the manual's pages."""

import re
import shlex

from markdown_it import MarkdownIt

from support.tools import ROOT

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_PARSER = MarkdownIt().enable("table")


def _inline_tokens(text):
    return [child for token in _PARSER.parse(text) for child in token.children or ()]


def commands(text):
    """Yield the words of each command in a block of shell, with True, and those of each span of code, with False."""
    for token in _PARSER.parse(text):
        if token.type != "fence" or token.info not in ("sh", "console"):
            continue
        for line in token.content.replace("\\\n", " ").splitlines():
            if token.info == "sh" or line.startswith("$ "):
                for command in line.removeprefix("$ ").split(" && "):
                    yield shlex.split(command, comments=True), True
    for token in _inline_tokens(text):
        if token.type == "code_inline":
            yield token.content.split(), False


def links(text):
    """Return the targets of the links and images that stay within the project."""
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _inline_tokens(text))
    return [target for target in targets if target and "://" not in target]


def anchors(text):
    """Return the anchors that GitHub gives a page's headings."""
    tokens = _PARSER.parse(text)
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
