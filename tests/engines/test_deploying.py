"""The steps of the container recipe, outside a container. They install a wheel, which then serves."""

import json
import os
import re
import shlex
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

from local_server import serving
from moe_plugin.host.tiers import candidate_tiers
from support.engines.engine import ENGINE
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.tools import ROOT, require, run

pytestmark = pytest.mark.exhaustive


def base_image(folder):
    """An environment with all that this one has, but the plugin. Returns the folder of its commands."""
    venv.create(folder, symlinks=True, with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for each in Path(site.getsitepackages()[0]).iterdir():
        if not re.match(r"_*(editable_impl_)?moe_plugin|pip\b", each.name) and not (packages / each.name).exists():
            (packages / each.name).symlink_to(each)
    script = Path(sys.executable).with_name(ENGINE).read_text().partition("\n")[2]
    (command := folder / "bin" / ENGINE).write_text(f"#!{folder}/bin/python\n{script}")
    command.chmod(0o755)
    return command.parent


def build(recipe, root, variables, **arguments):
    """Follows the recipe with its paths under `root`. Returns its variables and its entry point."""
    text = re.sub(r"(?<=[ =])/(?=opt|data)", f"{root}/", recipe.read_text().replace("\\\n", " "))
    defaults = {}
    for verb, rest in re.findall(r"(?m)^([A-Z]+) (.*)", text):
        if verb in ("ARG", "ENV"):
            (defaults if verb == "ARG" else variables).update(word.split("=", 1) for word in shlex.split(rest))
        elif verb == "COPY":
            (target := Path(rest.split()[1])).mkdir(parents=True)
            for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, target / name)
        elif verb == "RUN":
            run("sh", "-c", rest, cwd=root, **defaults | arguments | variables)
        elif verb == "ENTRYPOINT":
            assert arguments.keys() <= defaults.keys()
            return variables, json.loads(rest)
        else:
            assert verb in ("FROM", "VOLUME")
    raise AssertionError("there is no entry point")


def test_the_recipe_serves_without_compiling_and_restarts_from_its_store(tiny, tmp_path, monkeypatch):
    require("nvcc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    commands, model = base_image(tmp_path / "image"), tiny("deepseek", "ct-int4")
    assert run(commands / "python", "-c", "import moe_plugin", check=False).returncode
    variables, entry = build(
        ROOT / f"examples/deploy/{ENGINE}.Dockerfile",
        tmp_path,
        {"PATH": f"{commands}:{os.environ['PATH']}"},
        FORMATS="--format int4",
        TIERS=f"--isa {candidate_tiers()[0].name}",
        GPUS="--arch 89",
    )
    shutil.rmtree(tmp_path / "opt/moe-plugin/source")
    installed = run(commands / "python", "-c", "import moe_plugin; print(moe_plugin.__file__)").stdout
    assert installed.startswith(str(tmp_path / "image"))
    assert any((tmp_path / "opt/moe-plugin/kernels").glob("sm_89_*/*.so"))
    flags = ["--moe-placement", "cpu", "--skip-tokenizer-init", *["--enforce-eager"] * (ENGINE == "vllm")]
    for expected in ("packing .* of experts into", "their experts are not read or packed"):
        with (
            (tmp_path / "log").open("w") as log,
            serving(ENGINE, model.folder, *flags, log=log, environment=variables, command=entry) as server,
        ):
            assert disagreement(server.prompt_logprobs(PROMPT), model.logprobs) <= AGREEMENT
        printed = (tmp_path / "log").read_text()
        assert re.search(expected, printed) and "format int4" in printed and "moe-plugin: compiling" not in printed
    assert any((tmp_path / "data/experts").iterdir())
