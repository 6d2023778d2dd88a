"""The manual's commands parse, and its links lead somewhere."""

import itertools
import re

import pytest
import typer

from moe_plugin.cli import app
from moe_plugin.core.formats import FORMATS
from moe_plugin.serving.frontend.settings import Settings
from support.manual import pages
from support.tools import ROOT

FIELDS = {Settings.flag(field): field for field in Settings.model_fields}
FLAGS_OF_OTHERS = {"--moe-backend", "--moe-runner-backend", "--moe-a2a-backend", "--moe-cache-mib"}
FOLDERS = ("scripts/", "benchmarks/", "examples/", "tests/", "moe_plugin/", "csrc/", ".ci/")
PLACEHOLDER = re.compile(r"[A-Z]+|NGiB")
PROGRAM = typer.main.get_command(app)


def check_own_command(words, is_whole):
    """Parse the words after `moe-plugin`. Within a sentence, a command may lack its arguments."""
    command = PROGRAM
    while words and hasattr(command, "commands"):
        assert words[0] in command.commands, f"there is no command {words[0]}"
        command = command.commands[words[0]]
        words = words[1:]
    if words or is_whole:
        values = command.make_context(command.name, list(words)).params
        assert set(values.get("formats") or ()) <= {*FORMATS, "all"}, "there is no such format"


def check_flags(words, is_whole):
    given = {}
    for flag, value in itertools.pairwise([*words, None]):
        if flag.startswith("--moe-") and flag not in FLAGS_OF_OTHERS:
            assert flag in FIELDS, f"there is no flag {flag}"
            assert value or not is_whole, f"{flag} has no value"
            if value and not PLACEHOLDER.fullmatch(value):
                given[FIELDS[flag]] = value
    if given:
        (Settings.resolve if is_whole else Settings.parse)(given)


def check_files(words):
    for index, word in enumerate(words):
        if word.startswith(FOLDERS):
            assert (ROOT / word).exists(), f"there is no {word}"
        if re.fullmatch(r"benchmarks/[\w/]+\.py", word):
            for option in (later for later in words[index:] if later.startswith("--")):
                assert f'"{option}"' in (ROOT / word).read_text(), f"{word} has no {option}"


def check_commands(text):
    for words, is_whole in pages.commands(text):
        check_files(words)
        check_flags(words, is_whole)
        own = words[1:] if words and words[0].startswith("scripts/with-") else words
        if own[:1] == ["moe-plugin"]:
            check_own_command(own[1:], is_whole)


def check_links(text, path):
    for link in pages.links(text):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists(), f"there is no {link}"
        assert not anchor or anchor in pages.anchors(target.read_text()), f"there is no {link}"


@pytest.mark.parametrize("page", pages.PAGES)
def test_commands_parse_and_links_lead_somewhere(page):
    text = (ROOT / page).read_text()
    check_commands(text)
    check_links(text, ROOT / page)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("`moe-plugin store clean`", "no command clean"),
        ("```sh\nscripts/with-vllm moe-plugin plan MODEL \\\n  --gpu 16G\n```", "--gpu"),
        ("```console\n$ moe-plugin plan\n```", "(?i)model"),
        ("`moe-plugin build --format q9_k`", "no such format"),
        ("| a |\n|---|\n| `--moe-place cpu` |", "no flag --moe-place"),
        ("`--moe-dense int5`", "int5"),
        ("```sh\nvllm serve MODEL --moe-dense int8\n```", "without --moe-placement"),
        ("`scripts/absent`", "no scripts/absent"),
        ("`benchmarks/models/decode_speed.py vllm --absent`", "no --absent"),
        ("[a](docs/absent.md)", "no docs/absent.md"),
        ("[a](docs/flags.md#absent)", "no docs/flags.md#absent"),
    ],
)
def test_a_mistake_is_noticed(text, problem):
    with pytest.raises(Exception, match=problem):
        check_commands(text)
        check_links(text, ROOT / "README.md")


def test_the_table_of_flags_has_values_that_are_accepted():
    rows = re.findall(r"^\| `(--moe-[a-z-]+)` \|(.*?)\|", (ROOT / "docs/flags.md").read_text(), re.MULTILINE)
    assert {flag for flag, _ in rows} == set(FIELDS)
    for flag, values in rows:
        for value in re.findall("`(.*?)`", values):
            Settings.parse({FIELDS[flag]: value})


def test_the_readme_lists_every_page():
    listed = {link for link in pages.links((ROOT / "README.md").read_text()) if "#" not in link}
    assert listed == set(pages.PAGES) - {"README.md"}


def test_the_pages_that_the_source_names_exist():
    sources = [*ROOT.glob("moe_plugin/**/*.py"), *ROOT.glob("adapters/**/*.py"), *ROOT.glob("examples/deploy/*")]
    sources.append(ROOT / "examples/prometheus_alerts.yml")
    named = {page for path in sources for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and named <= set(pages.PAGES)
