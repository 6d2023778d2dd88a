"""An engine's classes, from its source. Many of its modules import only on some GPUs."""

import importlib.util
import re
from pathlib import Path


def subclasses(package, base):
    """The names of all that derive from the class of that name, however far down."""
    (folder,) = importlib.util.find_spec(package).submodule_search_locations
    texts = (path.read_text() for path in Path(folder).rglob("*.py"))
    classes = [match for text in texts for match in re.findall(r"^ *class (\w+)\(([^)]*)\)", text, re.MULTILINE)]
    found = {base}
    while more := {name for name, bases in classes if found & set(re.findall(r"\w+", bases))} - found:
        found |= more
    return found - {base}
