"""GGUF headers, from a disk and from a hub on loopback."""

import contextlib
import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.checkpoint.gguf.file import GgufError, GgufFile, GgufIndex
from moe_plugin.checkpoint.gguf.header import HeaderError, read_header
from moe_plugin.checkpoint.gguf.source import names_gguf, open_file, read_index
from moe_plugin.model.gguf_model import read_gguf_model
from support.models.gguf_files import write_gguf
from support.models.mock_hub import mock_hub
from support.models.published_configs import write_config

BANK = (np.zeros((4, 256, 144), np.uint8), "Q4_K")
TENSORS = {f"blk.{layer}.ffn_{name}_exps.weight": BANK for layer in range(2) for name in ("gate", "up", "down")}
DOWN, REPOSITORY = "blk.0.ffn_down_exps.weight", "made-up/model-GGUF"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def by_hand(path, fields=(), tensors=(), size=1 << 20):
    fields = {"general.architecture": struct.pack("<I", 8) + text("a")} | dict(fields)
    tensors = {DOWN: (256, 256, 4)} | dict(tensors)
    data = (
        b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields)) + b"".join(text(k) + v for k, v in fields.items())
    )
    for index, (name, shape) in enumerate(tensors.items()):
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 12, index * BANK[0].nbytes)
    with path.open("wb") as file:
        file.write(data)
        file.truncate(size)
    return path


def test_it_agrees_with_the_gguf_package(path):
    texts = {"list": [1, 2, 3], "reals": [0.5], "flags": [True], "words": ["a", "bc"], "text": "größe"}
    write_gguf(path, TENSORS | {"odd": np.ones(3, np.float32), "last": np.ones((2, 5), np.float16)}, texts=texts)
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    assert {key: ours.field(key) for key in texts} | {"words": list(ours.field("words"))} == texts
    for tensor in theirs.tensors:
        own = ours.tensors[tensor.name]
        assert (own.entry.start, own.nbytes, own.type_name) == (
            tensor.data_offset,
            tensor.n_bytes,
            tensor.tensor_type.name,
        )
        assert own.shape == tuple(tensor.shape[::-1])


def test_a_large_vocabulary_is_passed_over(path):
    tokens = struct.pack("<IIQ", 9, 8, 150_000) + b"".join(text(f"t{index}") for index in range(150_000))
    by_hand(path, {"tokens": tokens, "merges": tokens}, size=8 << 20)
    tracemalloc.start()
    file, (_, peak) = GgufFile(path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert file.tensors[DOWN].shape == (4, 256, 256) and peak < 24 << 20


@pytest.mark.parametrize(
    ("fields", "tensors", "reason"),
    [
        ({"types": struct.pack("<IIQ", 9, 5, 10**9)}, {}, "runs past its end"),
        ({"types": struct.pack("<IIQ", 9, 0, 200 << 20)}, {}, "claims more than 128 MiB"),
        ({"tokens": struct.pack("<IIQ", 9, 8, 10**7)}, {}, "claims 10000000 strings"),
        ({"tokens": struct.pack("<IIQQ", 9, 8, 2, 2**63)}, {}, "runs past its end"),
        ({"odd": struct.pack("<IIQ", 9, 13, 1)}, {}, "unknown type 13"),
        ({"nested": struct.pack("<IIQ", 9, 9, 10**9)}, {}, "arrays within arrays"),
        ({"general.alignment": struct.pack("<II", 4, 0)}, {}, "alignment is 0"),
        ({"a.block_count": struct.pack("<I", 8) + text("1")}, {}, "a.block_count is '1', not a count"),
        ({"a.block_count": struct.pack("<II", 4, 10**9)}, {}, "claims 1000000000 layers"),
        ({}, {"blk.999999999.attn_norm.weight": (16,)}, "claims 1000000000 layers"),
        ({}, {DOWN: (256, 256, 0)}, r"has the shape \[0, 256, 256\]"),
        ({}, {DOWN: (256, 1024)}, r"has the shape \[1024, 256\]"),
        ({}, {DOWN: (2**62, 2**62, 2**62)}, "ends within"),
        ({}, {DOWN: (1,) * 5}, "claims 5 dimensions"),
    ],
)
def test_an_absurd_header_is_named(path, fields, tensors, reason):
    with pytest.raises(GgufError, match=f"model.gguf .*{reason}") as raised:
        GgufFile(by_hand(path, fields, tensors, size=256 << 20))
    assert ("Download it again" in str(raised.value)) == (reason in ("runs past its end", "ends within"))


def test_arrays_within_arrays_are_passed_over(path):
    assert GgufFile(write_gguf(path, TENSORS, texts={"nested": [[1, 2], [3]], "after": "a"})).field("after") == "a"


def test_no_part_is_kept_open(path):
    first = write_gguf(path, TENSORS, split_max_tensors=1)
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    file = GgufFile(first)
    assert len(file.parts) == 6 and len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208
    file.parts[file.tensors[DOWN].part].write_bytes(b"another")
    with pytest.raises(GgufError, match="changed while it was read"):
        file.rows(file.tensors[DOWN])


@pytest.mark.parametrize("suffixes", [(".part1of2", ".part2of2"), ("-split-a", "-split-b"), (".part-aa", ".part-ab")])
def test_pieces_of_a_file_are_to_be_joined(path, suffixes):
    whole = write_gguf(path, TENSORS).read_bytes()
    path.unlink()
    pieces = [path.with_name(path.name + suffix) for suffix in suffixes]
    pieces[0].write_bytes(whole[:5000])
    pieces[1].write_bytes(whole[5000:])
    for name in (*pieces, path):
        with pytest.raises(GgufError, match=f"cat -- {pieces[0].name} {pieces[1].name} > model.gguf"):
            GgufFile(name)


@pytest.mark.parametrize(
    ("architecture", "names", "cause"),
    [
        ("llama", ("ffn_gate.3", "ffn_down.3"), "has a tensor for each expert"),
        ("gptoss", ("ffn_gate_up_exps", "ffn_down_exps"), "gate and up in one tensor"),
        ("gpt-oss", ("ffn_gate_up_exps", "ffn_down_exps"), "gate and up in one tensor"),
    ],
)
def test_another_layout_is_refused_by_name(path, architecture, names, cause):
    with pytest.raises(GgufError, match=cause):
        GgufFile(write_gguf(path, {f"blk.0.{name}.weight": BANK for name in names}, architecture=architecture))


def test_other_versions_and_byte_orders(path):
    with pytest.raises(GgufError, match="is big-endian"):
        GgufFile(write_gguf(path, TENSORS, endianess=gguf.GGUFEndian.BIG))
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 1, 0, 0))
    with pytest.raises(GgufError, match="is in version 1 of GGUF"):
        GgufFile(path)


def test_no_change_to_a_header_gives_a_traceback(path):
    whole = write_gguf(path, TENSORS, sizes={"nextn_predict_layers": 0}).read_bytes()

    @given(st.dictionaries(st.integers(0, 560), st.integers(0, 255), min_size=1, max_size=4))
    def check(changes):
        data = bytearray(whole)
        for offset, value in changes.items():
            data[offset] = value
        with contextlib.suppress(HeaderError, GgufError):
            index = GgufIndex("changed", [read_header(lambda start, stop: data[start:stop], len(data))])
            assert all(each.entry.start + each.entry.available_bytes <= len(data) for each in index.tensors.values())

    check()


def test_what_is_not_read_may_be_of_any_type(path):
    unknown = (np.zeros((4, 256, 7), np.uint8), 9999, 256)
    others = {"token_embd.weight": unknown, "blk.0.ffn_up_shexp.weight": unknown, "blk.2.ffn_up_exps.weight": unknown}
    file = GgufFile(write_gguf(path, others | TENSORS, layers=3, sizes={"nextn_predict_layers": 1}))
    assert file.tensors["token_embd.weight"].type_name == "type 9999" and file.layer_counts == {2, 3}


@pytest.mark.parametrize(("type_id", "name"), [(335, "IQ2_BN_R4"), (397, "Q8_K_R16"), (9999, "type 9999")])
def test_experts_of_a_type_without_a_kernel_are_refused_by_name(path, type_id, name):
    with pytest.raises(GgufError, match=f"holds {DOWN} as {name}, which is an unsupported type"):
        GgufFile(write_gguf(path, TENSORS | {DOWN: (BANK[0], type_id, 256)}))


@pytest.mark.parametrize(
    ("type_id", "row_bytes", "bits"), [(42, 68, "2.125"), (42, 42, "1.312"), (40, 36, "1.125"), (40, 176, "5.5")]
)
def test_an_id_that_a_fork_uses_otherwise_is_told_by_size(path, type_id, row_bytes, bits):
    with pytest.raises(GgufError, match=f"as type {type_id}, in rows of 256 at {bits} bits a weight, which is not"):
        GgufFile(write_gguf(path, TENSORS | {DOWN: (np.zeros((4, 256, row_bytes), np.uint8), type_id, 256)}))


def test_rotated_weights_are_refused(path):
    with pytest.raises(GgufError, match="has rotated weights"):
        GgufFile(write_gguf(path, TENSORS, texts={"prism.hadamard.transform": "any"}))


@pytest.fixture
def published(hub, tmp_path):
    """Every model has its file's name as its own."""
    folder = tmp_path / "repository"
    (folder / "UD-Q2_K_XL").mkdir(parents=True)
    for name in ("m-BF16", "m-F16", "m-IQ2_K", "m-Q2_K", "m-Q4_K_M", "m-UD-Q4_K_M", "a-mmproj-F16", "mtp-m-Q8_0"):
        write_gguf(folder / f"{name}.gguf", TENSORS, texts={"general.name": name})
    large = TENSORS | {"output.weight": np.zeros(2 << 20, np.float32)}
    write_gguf(folder / "UD-Q2_K_XL/m-UD-Q2_K_XL.gguf", large, texts={"general.name": "split"}, split_max_tensors=3)
    write_gguf(folder / "m-IQ2_BN.gguf", large | {DOWN: (BANK[0], 135, 256)})
    hub.publish(REPOSITORY, folder)
    return folder


@pytest.mark.parametrize(
    ("tag", "name"),
    [("q4_k_m", "m-Q4_K_M"), ("F16", "m-F16"), ("Q2_K", "m-Q2_K"), ("Q2_K_XL", "split"), ("m-BF16.gguf", "m-BF16")],
)
def test_a_quantization_is_chosen_by_its_tag(published, tag, name):
    assert names_gguf(f"{REPOSITORY}:{tag}") and read_index(f"{REPOSITORY}:{tag}").field("general.name") == name


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{REPOSITORY}:Q8_0", "Choose one of BF16, F16, IQ2_BN, IQ2_K, Q2_K, Q4_K_M, UD-Q2_K_XL, UD-Q4_K_M"),
        (f"{REPOSITORY}:IQ2_BN", "as IQ2_BN, which is an unsupported type"),
        ("no/such:Q4_K_M", "is not given by Hugging Face"),
    ],
)
def test_what_cannot_be_served_is_refused_before_its_download(hub, published, name, message):
    with pytest.raises(GgufError, match=f"--moe-gguf {name} .*{message}"):
        open_file(name, refresh=True)
    assert sum(hub.sent) <= 1 << 20 and not list(hub.cache.rglob("*.gguf"))


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_split_files_headers_are_read_without_it(hub, published, has_ranges):
    hub.has_ranges = has_ranges
    index = read_index(f"{REPOSITORY}:UD-Q2_K_XL")
    assert index.tensors == GgufFile(next(published.glob("*/*-00002-*"))).tensors and not hub.cache.exists()
    assert sum(hub.sent) < 2 << 20 or not has_ranges


def test_a_download_is_kept_for_workers_and_for_when_the_hub_fails(hub, published, monkeypatch, log):
    name = f"{REPOSITORY}:UD-Q2_K_XL"
    parts = open_file(name, refresh=True).parts
    assert [part.read_bytes() for part in parts] == [path.read_bytes() for path in sorted(published.glob("*/*"))]
    hub.requests.clear()
    assert open_file(name).parts == parts and not hub.requests and len(list(hub.cache.rglob("*.gguf"))) == 3
    del hub.branches[REPOSITORY]
    assert open_file(name, refresh=True).parts == parts and "using the cached" in log.text
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_file(name, refresh=True).parts == parts
    with pytest.raises(GgufError, match="is not in the cache, and HF_HUB_OFFLINE is set"):
        open_file(f"{REPOSITORY}:Q4_K_M", refresh=True)


def test_a_file_that_is_uploaded_again_is_downloaded_again(hub, published):
    open_file(name := f"{REPOSITORY}:Q4_K_M", refresh=True)
    write_gguf(published / "m-Q4_K_M.gguf", TENSORS, texts={"general.name": "mended"})
    hub.publish(REPOSITORY, published)
    assert open_file(name, refresh=True).field("general.name") == open_file(name).field("general.name") == "mended"


@pytest.mark.parametrize(
    ("own_name", "key", "named", "planned", "note"),
    [
        ("Tiny A3B", "base_model.0", "org/Tiny-A3B", "org/Tiny-A3B", "names org/Tiny-A3B as its base model."),
        ("Hf", "source", "org/Tiny-A3B", "org/Tiny-A3B", "names org/Tiny-A3B as its base model."),
        ("Tiny A3B", "base_model.0", "org/Tiny-A3B-Base", "org/Tiny-A3B", "taken to be made from org/Tiny-A3B;"),
        ("Tuned", "base_model.0", "org/Tiny-A3B", "org/Tiny-A3B", "If it is a fine-tune of that"),
        ("Gone", "base_model.0", "org/Gone", "HF_MODEL", "names org/Gone as its base model, which cannot"),
        ("Odd", "base_model.0", "a/b; rm -r c", "HF_MODEL", "in place of HF_MODEL"),
    ],
)
def test_a_plan_names_the_model_that_a_file_was_made_from(hub, tmp_path, path, own_name, key, named, planned, note):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2}
    for name in ("org/Tiny-A3B", "org/Tiny-A3B-Base"):
        hub.publish(name, write_config(tmp_path / name[4:], "qwen3", **sizes, num_hidden_layers=2))
    texts = {"general.name": own_name, f"general.{key}.repo_url": f"https://huggingface.co/{named}"}
    write_gguf(path, TENSORS, texts=texts, sizes={"expert_used_count": 2})
    hub.publish(REPOSITORY, {"m-Q4_K_M.gguf": path.read_bytes()})
    model = read_gguf_model(f"{REPOSITORY}:Q4_K_M")
    assert (model.name, model.gguf) == (planned, f"{REPOSITORY}:Q4_K_M") and note in " ".join(model.notes)
