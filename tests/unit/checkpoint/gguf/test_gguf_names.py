"""Which file OWNER/REPO:TAG means."""

import socket

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download

from moe_plugin.checkpoint.gguf.file import GgufError
from moe_plugin.checkpoint.gguf.names import candidates
from moe_plugin.checkpoint.gguf.source import names_gguf, open_file, read_index, settle
from support.models.gguf_files import write_gguf
from support.models.mock_hub import mock_hub, point_client_at

REPOSITORY = "made-up/model-GGUF"
BANK = (np.zeros((2, 32, 34), np.uint8), "Q8_0")
EXPERTS = {f"blk.0.ffn_{name}_exps.weight": BANK for name in ("gate", "up", "down")}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


@pytest.fixture
def file(tmp_path):
    def make(name, tensors=EXPERTS, layers=1, **options):
        return write_gguf(tmp_path / "f.gguf", tensors, layers, texts={"general.name": name}, **options).read_bytes()

    return make


def name_of(index):
    return index.field("general.name")


# What find_best_model in llama.cpp's common/download.cpp gives for these files.
@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        ("m-BF16 m-F16", "f16", "m-F16"),
        ("m-IQ4_XS_Q8_0 m-Q8_0", "Q8_0", "m-Q8_0"),
        ("m-IQ4_XS_Q8_0", "Q8_0", None),
        ("m-Q4_K_M m-Q4_K_S", "Q4_K", None),
        ("m-IQ2_K m-Q2_K", "Q2_K", "m-Q2_K"),
        ("m.Q4_K_M m.i1-Q4_K_S", "i1-Q4_K_S", "m.i1-Q4_K_S"),
        ("m-UD-Q4_K_M", "Q4_K_M", "m-UD-Q4_K_M"),
        ("m-Q4_K_M m-UD-Q4_K_M", "UD-Q4_K_M", "m-UD-Q4_K_M"),
        ("Q8_0/m-Q8_0-00001-of-00002 Q8_0/m-Q8_0-00002-of-00002", "Q8_0", "Q8_0/m-Q8_0-00001-of-00002"),
        ("Q8_0/m m-Q4_0", "Q8_0", None),
        ("a-imatrix-Q8_0 mmproj-Q8_0 mtp-m-Q8_0 z-Q8_0", "Q8_0", "z-Q8_0"),
        ("m-Q2_K m-Q4_K_M m-Q8_0", "", "m-Q4_K_M"),
        ("m-Q2_K m-Q8_0", "", "m-Q8_0"),
        ("imatrix m-Q2_K m-Q3_K", "", "m-Q2_K"),
    ],
)
def test_a_tag_means_what_it_does_in_llama_cpp(names, tag, chosen):
    assert candidates([f"{name}.gguf" for name in names.split()], tag)[:1] == ([f"{chosen}.gguf"] if chosen else [])


def test_the_plain_file_comes_before_a_variant_wherever_that_is():
    assert candidates(["UD-Q4_K_M/m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf"], "Q4_K_M")[0] == "m-Q4_K_M.gguf"


def test_a_tag_may_follow_an_underscore_if_no_other_file_has_it():
    assert candidates(["a_IQ4_XS_Q8_0.gguf", "b_q8_0.gguf"], "Q8_0") == ["b_q8_0.gguf"]


def test_files_are_told_apart_by_their_headers_and_by_whole_names(hub, file):
    drafts = {name.replace("blk.0", "blk.1"): bank for name, bank in EXPERTS.items()}
    dense = {"output.weight": np.ones((4, 4), np.float32)}
    files = {
        "MTP/a-Q8_0-MTP.gguf": file("draft", drafts, layers=2, sizes={"nextn_predict_layers": 1}),
        "MTP/b-Q8_0.gguf": file("dense draft", dense),
        "imatrix-Q2_K.gguf": file("imatrix", dense),
        "m-Q8_0.gguf": file("model"),
        "m-imatrix-Q2_K.gguf": file("calibrated"),
        "my mtp-model (v2).gguf": file("odd"),
    }
    hub.publish(REPOSITORY, files)
    for tag, name in {":Q8_0": "model", "": "model", ":Q2_K": "calibrated", ":my mtp-model (v2).gguf": "odd"}.items():
        assert names_gguf(REPOSITORY + tag) and name_of(read_index(REPOSITORY + tag)) == name
        assert name_of(open_file(REPOSITORY + tag, refresh=True)) == name
    with pytest.raises(GgufError, match="holds only the draft layers"):
        read_index(f"{REPOSITORY}:a-Q8_0-MTP.gguf")


def test_a_tag_means_one_file_whatever_the_cache_holds(hub, file, monkeypatch):
    name = f"{REPOSITORY}:Q4_K_M"
    hub.publish(REPOSITORY, {f"m-{tag}.gguf": file(tag) for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q5_K_M", "Q8_0")})
    for tag in ("UD-Q4_K_M", "Q8_0"):
        hf_hub_download(REPOSITORY, f"m-{tag}.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert name_of(open_file(f"{REPOSITORY}:Q8_0")) == "Q8_0"
        for absent in (name, REPOSITORY):
            with pytest.raises(GgufError, match="is not in the cache"):
                open_file(absent)
    assert name_of(read_index(name)) == name_of(open_file(name)) == "Q4_K_M"
    assert name_of(open_file(f"{REPOSITORY}:Q5_K_M", refresh=True)) == "UD-Q5_K_M"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert name_of(open_file(f"{REPOSITORY}:Q5_K_M", refresh=True)) == "UD-Q5_K_M"


def test_a_revision_pins_the_file_and_workers_get_the_one_that_the_start_chose(hub, file):
    name = f"{REPOSITORY}:Q8_0"
    old = hub.publish(REPOSITORY, {"m-Q8_0.gguf": file("old")})
    assert (settled := settle(name)) == f"{REPOSITORY}@{old}:m-Q8_0.gguf"
    new = hub.publish(REPOSITORY, {"m-Q8_0.gguf": file("new")})
    assert name_of(read_index(name)) == name_of(open_file(name, refresh=True)) == "new"
    assert name_of(open_file(pinned := f"{REPOSITORY}@{old}:Q8_0", refresh=True)) == "old"
    assert next(hub.cache.glob("*/refs/main")).read_text() == new
    hub.requests.clear()
    assert name_of(open_file(settled)) == name_of(open_file(pinned, refresh=True)) == "old" and not hub.requests
    with pytest.raises(GgufError, match="has no such revision"):
        open_file(f"{REPOSITORY}@v2:Q8_0", refresh=True)


def test_a_new_model_card_costs_no_bytes_and_a_replacement_is_checked_first(hub, file, monkeypatch, log):
    name, files = f"{REPOSITORY}:Q8_0", {"m-Q8_0.gguf": file("good")}
    hub.publish(REPOSITORY, files)
    open_file(name, refresh=True)
    commit = hub.publish(REPOSITORY, files | {"README.md": b"new"})
    hub.sent.clear()
    assert name_of(open_file(name, refresh=True)) == "good" and not hub.sent
    in_f32 = dict.fromkeys(EXPERTS, np.zeros((2, 512, 512), np.float32))
    hub.publish(REPOSITORY, {"m-Q8_0.gguf": file("bad", in_f32)})
    with pytest.raises(GgufError, match="unsupported type"):
        open_file(name, refresh=True)
    assert sum(hub.sent) <= 1 << 20 and f"{REPOSITORY}@{commit}:m-Q8_0.gguf" in log.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert name_of(open_file(name, refresh=True)) == "good"


def test_pieces_and_a_cut_upload_are_not_to_be_downloaded_again(hub, file):
    data = file("whole")
    files = {"m.Q8_0.gguf.part1of2": data[:999], "m.Q8_0.gguf.part2of2": data[999:], "m.Q4_0.gguf": data[:999]}
    hub.publish(REPOSITORY, files)
    for tag in ("Q8_0", "m.Q8_0.gguf.part2of2"):
        with pytest.raises(GgufError, match=r"cat -- m.Q8_0.gguf.part1of2 m.Q8_0.gguf.part2of2 > m.Q8_0.gguf"):
            read_index(f"{REPOSITORY}:{tag}")
    with pytest.raises(GgufError, match=r"is truncated on Hugging Face .* Choose another"):
        read_index(f"{REPOSITORY}:Q4_0")


def test_a_silent_hub_is_given_up(hub, file, monkeypatch, log):
    hub.publish(REPOSITORY, {"m-Q8_0.gguf": file("cached")})
    open_file(f"{REPOSITORY}:Q8_0", refresh=True)
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        point_client_at(f"http://127.0.0.1:{silent.getsockname()[1]}", hub.cache, patch)
        patch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        assert name_of(open_file(f"{REPOSITORY}:Q8_0", refresh=True)) == "cached" and "using the cached" in log.text
        with pytest.raises(GgufError, match="cannot be had from Hugging Face"):
            read_index(f"{REPOSITORY}:Q4_0")


def test_what_is_taken_for_a_gguf_file(file, tmp_path):
    (blob := tmp_path / "sha256-00ff").write_bytes(file("blob"))
    assert names_gguf(str(blob)) and name_of(read_index(str(blob))) == "blob"
    assert not any(map(names_gguf, ("Qwen/Qwen3-30B-A3B", str(tmp_path), __file__)))
    with pytest.raises(GgufError, match="does not exist"):
        open_file("models/missing.gguf")
