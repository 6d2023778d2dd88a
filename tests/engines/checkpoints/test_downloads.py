"""Models by name, with an empty cache: the engine's reader gets no experts that it would pass over."""

import json
import re
import shutil

import gguf
import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file

from local_server import GRANITE, serving
from support.engines import engine
from support.engines.engine import ENGINE
from support.models import tiny_models
from support.models.gguf_files import write_gguf
from support.models.mock_hub import mock_hub, point_client_at
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.processes import EngineError

NAME, Q8_0 = "made-up/model", {"gate": "Q8_0", "up": "Q8_0", "down": "Q8_0"}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


def _run_by_name(url, cache, is_offline=False, ends_with_draft=False, **options):
    point_client_at(url, cache, pytest.MonkeyPatch())
    constants.HF_HUB_OFFLINE = is_offline
    if ends_with_draft:  # which SGLang loads on a CPU, but cannot run
        loaded = iter([None])
        engine.offline.call_after_loading(lambda _: next(loaded))
    return engine.offline.prompt_logprobs(NAME, PROMPT, **options)


def run(hub, moe, **options):
    hub.sent.clear()
    return engine.Result(*engine._logged(moe, _run_by_name, hub.url, hub.cache, **options))


def bytes_in(folder, is_counted):
    return sum(tensor.nbytes for name, tensor in load_file(folder / "model.safetensors").items() if is_counted(name))


def publish_with_gguf(hub, folder):
    """Returns the flag, and the bytes that the file will cost: its header is read before the rest."""
    data = (folder / "experts.gguf").read_bytes()
    (folder / "experts.gguf").unlink()
    hub.publish(NAME, folder)
    hub.publish(f"{NAME}-GGUF", {"model-Q8_0.gguf": data})
    return {"gguf": f"{NAME}-GGUF:q8_0"}, len(data) + (1 << 20)


@pytest.mark.parametrize(
    "ranks", [{}, *(pytest.param({kind: 2}, marks=pytest.mark.exhaustive) for kind in ("tp", "pp"))]
)
def test_a_gguf_file_by_name_and_only_the_dense_tensors(hub, tmp_path, ranks):
    model = tiny_models.build_with_gguf(tmp_path / "model", "qwen3", Q8_0)
    moe, gguf_bytes = publish_with_gguf(hub, model.folder)
    assert disagreement(run(hub, moe, **ranks).logprobs, model.logprobs) <= AGREEMENT
    assert 0 < sum(hub.sent) - gguf_bytes - bytes_in(model.folder, lambda name: ".experts." not in name) < 50_000


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [{"tp": 2}, {"pp": 2}], ids=str)
def test_a_gguf_file_is_refused_beside_a_changed_norm_even_with_its_layers_in_a_store(hub, tmp_path, ranks):
    model = tiny_models.build_with_gguf(tmp_path / "model", "qwen3", Q8_0)
    moe = publish_with_gguf(hub, model.folder)[0] | {"store": tmp_path / "store"}
    assert disagreement(run(hub, moe, **ranks).logprobs, model.logprobs) <= AGREEMENT
    name = "model.layers.1.post_attention_layernorm.weight"
    hub.publish(NAME, tiny_models.rewritten(model.folder, tmp_path / "other", lambda all: all | {name: 3 * all[name]}))
    with pytest.raises(EngineError, match=f"blk.1.ffn_norm.weight differs from {name}"):
        run(hub, moe, **ranks)


@pytest.mark.exhaustive
def test_a_store_needs_no_more_than_the_dense_tensors(hub, tiny, tmp_path):
    model, moe = tiny("deepseek", "ct-int4"), {"store": tmp_path / "store"}
    hub.publish(NAME, model.folder)
    assert disagreement((first := run(hub, moe)).logprobs, model.logprobs) <= AGREEMENT
    shutil.rmtree(hub.cache)
    assert run(hub, moe).logprobs == first.logprobs
    assert 0 < sum(hub.sent) - bytes_in(model.folder, lambda name: ".experts." not in name) < 50_000
    assert run(hub, moe, is_offline=True).logprobs == first.logprobs and not hub.sent
    hub.publish(NAME, {path.name: path.read_bytes() for path in model.folder.iterdir()} | {"README.md": b"new"})
    next(moe["store"].glob("*/layer-2.experts")).unlink()
    assert run(hub, moe).logprobs == first.logprobs
    assert 0 < sum(hub.sent) - bytes_in(model.folder, lambda name: ".2.mlp.experts." in name) < 100_000


@pytest.mark.exhaustive
@pytest.mark.skipif(ENGINE == "vllm", reason="without a GPU, vLLM does not even load a draft")
def test_a_layer_that_predicts_further_tokens_gets_its_own_experts(hub, tmp_path, capsys):
    model = tiny_models.build_with_gguf(tmp_path / "model", "deepseek", Q8_0)
    tensors = load_file(model.folder / "model.safetensors")
    norm, embedding = tensors["model.norm.weight"], tensors["model.embed_tokens.weight"]
    own = {name.removeprefix("model.layers.2."): each for name, each in tensors.items() if ".layers.2." in name}
    own |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    own |= {"embed_tokens.weight": embedding, "shared_head.head.weight": embedding}
    own["eh_proj.weight"] = embedding.T
    tiny_models.save(model.folder, tensors | {f"model.layers.3.{name}": each for name, each in own.items()})
    config = model.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))
    moe, gguf_bytes = publish_with_gguf(hub, model.folder)
    with pytest.raises(EngineError):
        run(hub, moe, speculative_algorithm="EAGLE", ends_with_draft=True)
    assert re.findall(r"took over (\d) .* format (\w+)", capsys.readouterr().out) == [("2", "q8_0"), ("1", "bf16")]
    needed = bytes_in(model.folder, lambda name: ".experts." not in name or ".layers.3." in name)
    assert 0 < sum(hub.sent) - gguf_bytes - needed < 100_000


def granite_as_gguf(path):
    tensors = {}
    with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as file:
        for layer in range(24):
            fused, down, router = (
                file.get_tensor(f"model.layers.{layer}.block_sparse_moe.{name}.weight").float()
                for name in ("input_linear", "output_linear", "router.layer")
            )
            tensors[f"blk.{layer}.ffn_gate_inp.weight"] = router.numpy()
            for name, weights in zip(("gate", "up", "down"), (*fused.chunk(2, dim=1), down), strict=True):
                data = gguf.quants.quantize(weights.contiguous().numpy(), gguf.GGMLQuantizationType.Q4_0)
                tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = (data, "Q4_0")
    return write_gguf(path, tensors, layers=24, architecture="granitemoe")


@pytest.mark.exhaustive
def test_granite_answers_from_a_gguf_file_with_an_empty_cache(tmp_path):
    flags = ["--moe-placement", "cpu", "--moe-gguf", granite_as_gguf(tmp_path / "granite.gguf")]
    flags += {"vllm": ["--enforce-eager"], "sglang": ["--dtype", "float32"]}[ENGINE]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    for is_offline in ("0", "1"):
        variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": is_offline}
        with serving(ENGINE, GRANITE, *flags, environment=variables) as server:
            reply = server.post("/v1/chat/completions", messages=question, max_tokens=16, temperature=0)
            (served,) = server.post("/v1/models")["data"]  # which is a GET, having no body
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert served["id"] == GRANITE or is_offline == "1"  # when vLLM calls any model by its path
    fetched = sum(path.lstat().st_size for path in (tmp_path / "cache").rglob("*") if not path.is_dir())
    print(f"fetched {fetched} bytes")
    assert 250e6 < fetched < 270e6
