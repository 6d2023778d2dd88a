"""What the names of GGUF files say: which are parts or pieces of one file, and which file a tag means."""

import re
import shlex
from collections.abc import Collection, Iterable

USUAL_TAG = "Q4_K_M"

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
# Before GGUF had parts, large files were cut at any byte, as `split` does.
_PIECE = re.compile(r"(?P<whole>.+\.gguf)(\.part\d+of\d+|[-.]split-[a-z]+|\.part-?(\d+|[a-z]{1,2})|\.\d+|\.[a-z])")
# Repositories keep these beside the model, often with a quantization in their names. The list is llama.cpp's.
_COMPANIONS = ("mmproj", "mtp-", "eagle3-", "dflash-", "dspark-")
_DEFAULT_TAGS = (USUAL_TAG, "Q8_0")
_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|B?F(?:16|32)|(?:MX|NV)FP4\w*)(?=[.-])", re.IGNORECASE)


def part_names(name: str) -> list[str]:
    """Return the names of all the parts that this is one of."""
    match = _PART.fullmatch(name)
    if not (match and int(match["count"])):
        return [name]
    return [f"{match['stem']}-{index + 1:05}-of-{match['count']}.gguf" for index in range(int(match["count"]))]


def whole_of_piece(name: str) -> str | None:
    """Return the name of the file that this is a piece of, such as m.gguf for m.gguf.part1of2."""
    match = _PIECE.fullmatch(name)
    return match["whole"] if match else None


def pieces_of(whole: str, names: Iterable[str]) -> list[str]:
    """Return the pieces of a file, in order. One alone is taken for a file with an odd name, unless it says "of"."""
    pieces = sorted((name for name in names if whole_of_piece(name) == whole), key=lambda name: (len(name), name))
    return pieces if len(pieces) > 1 or any("of" in name.removeprefix(whole) for name in pieces) else []


def advice_on_pieces(whole: str, pieces: list[str]) -> str:
    """Return the text of an error, with the command that joins a file's pieces."""
    command = f"cat -- {shlex.join(pieces)} > {shlex.quote(whole)}"
    return f"is cut into pieces that are no GGUF files by themselves. Join them all, and give the result: {command}"


def candidates(names: Collection[str], tag: str) -> list[str]:
    """Return the files of a repository that a tag may mean, the best first. Each is named by its first part.

    A file's whole name always means that file. Otherwise the rules are llama.cpp's: the tag is a whole word of the
    path, in any case, and with no tag it is Q4_K_M, or else Q8_0, or else any. Where llama.cpp takes the first match,
    a file of another kind comes last here.
    """
    named = [name for name in names if tag in (name, _base_name(name))]
    if named:
        return [part_names(min(named, key=lambda name: (name != tag, name)))[0]]
    models = _models(names)
    if tag:
        return _with_tag(models, tag)
    preferred = [name for default in _DEFAULT_TAGS for name in _with_tag(models, default)]
    return sorted(dict.fromkeys([*preferred, *models]), key=_may_be_imatrix)


def is_variant(name: str, tag: str) -> bool:
    """Return whether a file has the tag only within a longer one, as UD-Q4_K_M has Q4_K_M."""
    return bool(re.search(rf"(^|[-./])UD-{re.escape(tag)}[.-]", name, re.IGNORECASE))


def tags_in(names: Collection[str]) -> list[str]:
    """Return a tag for each of a repository's models: its quantization, or its name if that shows none."""
    return sorted({(_QUANTIZATION.findall(name) or [name])[-1] for name in _models(names)})


def _with_tag(models: list[str], tag: str) -> list[str]:
    """Return the files whose names have the tag, the best first."""
    pattern = re.compile(rf"(^|[-./]){re.escape(tag)}[.-]", re.IGNORECASE)
    found = list(filter(pattern.search, models))
    # After an underscore, the tag counts only if it is the whole quantization: in my_model_Q8_0, not in IQ4_XS_Q8_0.
    found = found or [name for name in models if tag.upper() in _QUANTIZATION.findall(name.upper())]
    return sorted(found, key=lambda name: (_may_be_imatrix(name), is_variant(name, tag)))


def _models(names: Iterable[str]) -> list[str]:
    """Return the first part of each GGUF file, but for the vision encoders and drafts that go with a model."""
    files = {part_names(name)[0] for name in names if name.endswith(".gguf")}
    return sorted(name for name in files if not any(word in _base_name(name) for word in _COMPANIONS))


def _may_be_imatrix(name: str) -> bool:
    """Return whether a file's name suggests an importance matrix.

    llama.cpp passes over such a file, but some models have the word in their names. The header tells them apart.
    """
    return "imatrix" in _base_name(name)


def _base_name(name: str) -> str:
    return name.rpartition("/")[2]
