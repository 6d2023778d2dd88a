"""What users install, away from the checkout."""

import re
import shutil
import site
import sys
import tomllib
import zipfile

import pytest

from support.tools import ROOT, python, require, run

EXAMPLE = ROOT / "examples/one_layer.py"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository") / "moe-plugin"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*cache", ".git", ".venv", "__pycache__"))
    git = (require("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Snapshot"]):
        run(*git, *command)
    return folder


def test_the_wheel_holds_the_sources_and_nothing_for_tests(repository, tmp_path):
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository)
    (wheel,) = tmp_path.glob("moe_plugin-*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
        "moe_plugin",
        *(p.name for p in (ROOT / "adapters").iterdir()),
    }
    sources = {f"moe_plugin/{path.relative_to(ROOT)}" for path in (ROOT / "csrc").rglob("*") if path.is_file()}
    assert sources <= set(names)


@pytest.mark.exhaustive
def test_an_install_from_a_git_url_compiles_and_runs(repository, tmp_path):
    target = tmp_path / "site packages"
    python("-m", "pip", "install", "--no-deps", "--target", target, f"git+{repository.as_uri()}")
    # -S keeps the editable install out, and PATH lacks the environment's ninja, as when it was not activated.
    environment = {
        "PYTHONPATH": ":".join([str(target), *site.getsitepackages()]),
        "PATH": "/usr/bin:/bin",
        "MOE_PLUGIN_CACHE_DIR": tmp_path / "cache",
    }
    result = run(sys.executable, "-S", shutil.copy(EXAMPLE, tmp_path), cwd=tmp_path, **environment)
    assert "int4/" in result.stdout and result.stderr.startswith("moe-plugin: compiling runtime")


def test_installing_cannot_change_torch_or_the_engine():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["build-system"]["requires"] == ["hatchling"]
    assert "torch" in project["project"]["dependencies"]
    assert not any(re.search("[<~]|==|vllm|sglang", requirement) for requirement in project["project"]["dependencies"])


def test_only_an_adapters_table_of_names_and_its_probe_import_its_engine():
    """The probe starts the engine as any user's program would."""
    importing = re.compile(r"(?m)^ *(import|from) (vllm|sglang)\b|\"(vllm|sglang)\.")
    files = [path for folder in ("moe_plugin", "adapters") for path in (ROOT / folder).rglob("*.py")]
    assert {path.name for path in files if importing.search(path.read_text())} == {"names.py", "probe.py"}
