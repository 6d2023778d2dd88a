"""The steps of the container recipe, outside a container. They install a wheel, which serves, and is stopped."""

import contextlib
import http.client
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
from support.serving.scraping import scrape
from support.systemd import first_notification
from support.tools import ROOT, require, run

pytestmark = pytest.mark.exhaustive
ANSWER_TOKENS = 400  # which outlast the five seconds that SGLang may take to notice a stop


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
    """Follows the recipe with its paths under `root`. Returns its variables, its entry point and its health check."""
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
        elif verb == "HEALTHCHECK":
            health_check = rest.partition(" CMD ")[2]
        elif verb == "ENTRYPOINT":
            assert arguments.keys() <= defaults.keys()
            return variables, json.loads(rest), health_check
        else:
            assert verb in ("FROM", "VOLUME")
    raise AssertionError("there is no entry point")


def tokens_despite_a_stop(server):
    """Stops the server once a long answer has begun. Returns how many of its tokens arrive."""
    if ENGINE == "vllm":
        options = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "return_token_ids": True}
        events = server.open("/v1/completions", prompt=PROMPT[:4], stream=True, **options)
    else:
        sampling = {"max_new_tokens": ANSWER_TOKENS, "ignore_eos": True}
        events = server.open("/generate", input_ids=PROMPT[:4], sampling_params=sampling, stream=True)
    tokens = 0
    with events, contextlib.suppress(http.client.IncompleteRead, ConnectionError):
        for index, event in enumerate(json.loads(line[6:]) for line in events if line.startswith(b"data: {")):
            if index == 0:
                server.process.terminate()
            if ENGINE == "vllm":
                tokens += sum(len(choice["token_ids"] or ()) for choice in event.get("choices", ()))
            else:
                tokens = event["meta_info"]["completion_tokens"]
    server.process.wait(60)
    return tokens


def test_the_recipe_serves_without_compiling_stops_gently_and_restarts_from_its_store(tiny, tmp_path, monkeypatch):
    require("nvcc")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    commands, model = base_image(tmp_path / "image"), tiny("deepseek", "ct-int4")
    assert run(commands / "python", "-c", "import moe_plugin", check=False).returncode
    variables, entry, health_check = build(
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
    flags += ["--enable-metrics"] * (ENGINE == "sglang")
    # The second start is the control, since vLLM does not wait unless it is told to.
    starts = {"packing .* of experts into": {}, "their experts are not read or packed": {"SHUTDOWN_SECONDS": "0"}}
    for expected, changes in starts.items():
        with (
            (tmp_path / "log").open("w") as log,
            serving(ENGINE, model.folder, *flags, log=log, environment=variables | changes, command=entry) as server,
        ):
            assert disagreement(server.prompt_logprobs(PROMPT), model.logprobs) <= AGREEMENT
            assert any(re.fullmatch(r"info .*int4/\w+/fast.*", key) for key in scrape(server))
            url = f"{server.url}/health"
            run("sh", "-c", health_check, **variables | {"HEALTH_URL": url})
            assert first_notification(url, seconds=60) == ["READY=1", "WATCHDOG=1"]
            assert (tokens_despite_a_stop(server) == ANSWER_TOKENS) == (not changes or ENGINE == "sglang")
            assert run("sh", "-c", health_check, check=False, **variables | {"HEALTH_URL": url}).returncode == 1
        printed = (tmp_path / "log").read_text()
        assert re.search(expected, printed) and "format int4" in printed and "moe-plugin: compiling" not in printed
        assert all(re.search(r"\d\d:\d\d:\d\d", start) for start in re.findall("(.*)moe-plugin: ", printed))
    assert any((tmp_path / "data/experts").iterdir())
