"""A checkpoint's dense tensors by HTTP ranges, from a hub on loopback."""

import dataclasses
import errno
import hashlib
import itertools
import json
import os
import shutil
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import load_file, save

from moe_plugin.checkpoint.hub import excerpt as hub_excerpt
from moe_plugin.checkpoint.hub import without_experts
from moe_plugin.checkpoint.hub.file import HubFile
from moe_plugin.checkpoint.hub.without_experts import WithoutExperts
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.names import draft_layer, is_surely_routed
from moe_plugin.util.errors import PluginError
from support.models.mock_hub import mock_hub, point_client_at

NAME, PIECE = "made-up/model", 4096


def tensors(*names, size=1500):
    return {name: torch.randn(size, generator=torch.Generator().manual_seed(sum(name.encode()))) for name in names}


def layer(number):
    return tensors(*(f"model.layers.{number}.{part}.weight" for part in ("attn", "mlp.gate", "mlp.shared_experts.w1")))


def experts(number, prefix="model"):
    return tensors(*(f"{prefix}.layers.{number}.mlp.experts.{index}.up_proj.weight" for index in range(2)), size=50_000)


DENSE = layer(0) | layer(1) | layer(2) | {"model.empty": torch.zeros(0), "model.odd": torch.ones(3, dtype=torch.int8)}
DRAFT = experts(2)
SHARDS = [layer(0) | experts(0), experts(1), {k: v for k, v in DENSE.items() if k not in layer(0)} | DRAFT]
DENSE_BYTES = sum(each.nbytes for each in DENSE.values())


def checkpoint(shards=SHARDS, stem="model"):
    names = [f"{stem}-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    index = {"weight_map": {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}}
    files = {"config.json": b'{"num_hidden_layers": 2}'}
    if len(shards) == 1:
        return files | {f"{stem}.safetensors": save(shards[0])}
    files[f"{stem}.safetensors.index.json"] = json.dumps(index).encode()
    return files | dict(zip(names, map(save, shards), strict=True))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_excerpt, "_PIECE_BYTES", PIECE)
    with mock_hub(tmp_path) as hub:
        hub.waits = []
        for module in ("huggingface_hub.utils._http", "moe_plugin.checkpoint.hub.file"):
            monkeypatch.setattr(f"{module}.time", SimpleNamespace(**vars(time) | {"sleep": hub.waits.append}))
        hub.publish(NAME, checkpoint())
        yield hub


def provide(revision=None, folder=None, **options):
    hf_hub_download(NAME, "config.json", revision=revision)  # as an engine has by then
    location = Location(NAME, revision, folder)
    return WithoutExperts(location, location.commit(), **options).provide()


def holds(view, expected):
    found = {name: tensor for path in view.glob("*.safetensors") for name, tensor in load_file(path).items()}
    (index,) = view.glob("*.index.json")
    assert json.loads(index.read_text())["weight_map"].keys() == found.keys()
    return found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)


def is_piece(request):
    return request.size == PIECE


def fail_from(count, answer):
    calls = itertools.count()
    return lambda request: answer(request) if is_piece(request) and next(calls) >= count else None


@pytest.mark.parametrize(
    ("shards", "stem"), [(SHARDS, "model"), ([DENSE | experts(0)], "model"), (SHARDS, "consolidated")]
)
def test_only_the_dense_tensors_are_fetched_and_then_nothing(hub, shards, stem, monkeypatch, log):
    hub.publish(NAME, checkpoint(shards, stem))
    assert holds(view := provide(stem=stem), DENSE) and DENSE_BYTES < sum(hub.sent) < DENSE_BYTES + 3000
    assert not any("00002-of" in path for _, path in hub.requests) and "which leaves out its routed" in log.text
    assert all(path.name.startswith(stem) for path in view.iterdir())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert provide(stem=stem) == view


def test_a_mirror_that_gives_no_reason_for_a_missing_index(hub):
    hub.publish(NAME, checkpoint([DENSE | experts(0) | DRAFT]))
    hub.explains = False
    assert holds(provide(), DENSE) and holds(provide(draft_layers=1), DENSE | DRAFT)


def test_no_other_tool_takes_it_for_the_model(hub):
    view = provide()
    assert not (view / "config.json").exists() and not list(hub.cache.glob("*/snapshots/*/*.safetensors"))
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings
    whole = snapshot_download(NAME)
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in load_file(f"{whole}/model-00001-of-00003.safetensors")


def test_what_the_cache_has_whole_is_used_as_it_is(hub):
    shard = hf_hub_download(NAME, "model-00001-of-00003.safetensors")
    hub.sent.clear()
    assert holds(provide(), DENSE | experts(0)) and sum(hub.sent) < DENSE_BYTES
    Path(shard).resolve().unlink()
    Path(shard).unlink()
    assert holds(provide(), DENSE)
    snapshot_download(NAME)
    hub.sent.clear()
    assert provide() is None and not hub.sent


def test_a_download_folder_gets_it(hub, tmp_path):
    view = provide(folder=str(tmp_path / "downloads"))
    assert view.is_relative_to(tmp_path / "downloads") and holds(view, DENSE)


def test_a_draft_gets_its_own_experts_and_shares_the_rest(hub, log):
    provide()
    hub.sent.clear()
    assert holds(provide(draft_layers=1), DENSE | DRAFT)
    assert sum(hub.sent) < sum(each.nbytes for each in DRAFT.values()) + 3000
    assert provide(draft_layers=2) is None and "does not tell the draft's experts from the model's" in log.text


def test_a_drafts_file_that_the_index_omits(hub):
    hub.publish(NAME, checkpoint([DENSE, experts(0)]) | {"mtp.safetensors": save(experts(0, "mtp"))})
    assert holds(provide(), DENSE) and holds(provide(draft_layers=1), DENSE | experts(0, "mtp"))


def test_ranks_that_start_at_once_fetch_it_once(hub):
    hf_hub_download(NAME, "config.json")
    with ThreadPoolExecutor(4) as executor:
        (view,) = set(executor.map(lambda _: provide(), range(4)))
    assert holds(view, DENSE) and sum(hub.sent) < DENSE_BYTES + 3000


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (None, "is on a server that does not serve parts of files"),
        ({"config.json": b"{}", "pytorch_model.bin": b"weights"}, "has no model.safetensors"),
        (checkpoint([DENSE | tensors("blocks.0.moe.w_in")]), "has no tensor that is named as routed experts are"),
    ],
    ids=["no-ranges", "no-safetensors", "unknown-names"],
)
def test_the_engine_is_left_to_download_what_cannot_be_cut(hub, files, reason, log):
    hub.has_ranges = bool(files and hub.publish(NAME, files))
    assert provide() is None and f"the engine downloads all of {NAME}, since it {reason}" in log.text


def test_a_gated_model_needs_the_token_which_stays_with_the_hub(hub, monkeypatch):
    hf_hub_download(NAME, "config.json")
    hub.token = "made-up-token"
    with pytest.raises(PluginError, match=f"{NAME} is gated. .* `hf auth login`"):
        provide()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert holds(provide(), DENSE) and not hub.tokens_at_cdn and not hub.waits


def test_a_token_that_is_refused_midway_is_not_retried(hub):
    hub.on_download = fail_from(2, lambda request: request.reply(401))
    with pytest.raises(PluginError, match=r"not given by Hugging Face \(status 401\).*`hf auth login`"):
        provide()
    assert not hub.waits


def test_a_rate_limit_is_waited_out_as_the_client_does(hub):
    limit, calls = {"RateLimit": '"resolvers";r=0;t=55'}, itertools.count()
    hub.on_download = lambda request: request.reply(429, headers=limit) if next(calls) == 3 else None
    assert holds(provide(), DENSE) and hub.waits == [56]
    hub.on_download = lambda request: request.reply(429, headers=limit)
    with pytest.raises(PluginError, match="held back by Hugging Face's rate limit"):
        provide(draft_layers=1)


def test_a_cut_connection_goes_on_from_its_last_byte(hub):
    hub.on_download = lambda request: "cut" if request.size > 16 else None
    assert holds(provide(), DENSE) and sum(hub.sent) < DENSE_BYTES + 3000 and hub.waits


@pytest.mark.parametrize("is_harmed", [False, True])
def test_an_interrupted_fetch_is_resumed_and_checked(hub, is_harmed, monkeypatch):
    monkeypatch.setattr(hub_excerpt, "CONNECTIONS", 1)
    hub.on_download = fail_from(6, lambda request: setattr(request, "close_connection", True) or True)
    with pytest.raises(PluginError, match=r"cannot be had from Hugging Face .* Check the connection"):
        provide()
    assert not list(hub.cache.rglob("*.safetensors")) and len(hub.waits) >= 5
    for partial in hub.cache.rglob("*.partial") if is_harmed else ():  # as a power cut may leave it
        partial.write_bytes(bytes(partial.stat().st_size))
    hub.on_download, hub.sent = lambda _: None, []
    assert holds(provide(), DENSE) and (sum(hub.sent) > DENSE_BYTES) == is_harmed
    assert not [path for path in hub.cache.rglob("*") if path.suffix in (".partial", ".journal")]


def test_a_branch_that_moves_meanwhile_mixes_nothing(hub):
    first, changed = hub.branches[NAME], {name: -tensor for name, tensor in layer(0).items()}
    moved = checkpoint([changed | experts(0), *SHARDS[1:]])
    hub.on_download = lambda _: hub.publish(NAME, moved) and None
    assert holds(provide(), DENSE)
    hub.on_download, hub.sent = lambda _: None, []
    assert holds(provide(), DENSE | changed) and sum(hub.sent) < DENSE_BYTES / 2  # the other shard's part is kept
    assert holds(provide(first), DENSE)


def test_a_mirror_that_changes_a_commit_is_caught(hub):
    files = hub.commits[NAME, hub.branches[NAME]]
    other = hub.commits["other/model", hub.publish("other/model", checkpoint([experts(0) | layer(1), *SHARDS[1:]]))]
    hub.on_download = lambda request: files.update(other) if request.start == 8 else None
    with pytest.raises(PluginError, match="changed on the server while it was being read"):
        provide()


@pytest.mark.parametrize("etag", ['"another"', 'W/"another"', '"{digest}-and-more"'])
def test_a_mirror_that_sends_bytes_of_another_file_under_a_plain_etag(hub, etag):
    hub.redirects = False

    def other_file(request):
        span = f"bytes {request.start}-{request.start + PIECE - 1}/{len(request.whole)}"
        digest = hashlib.sha256(request.whole).hexdigest()
        return request.reply(206, bytes(PIECE), {"Content-Range": span, "ETag": etag.format(digest=digest)})

    hub.on_download = fail_from(1, other_file)
    with pytest.raises(PluginError, match="changed on the server while it was being read"):
        provide()
    hub.on_download = lambda _: None
    assert holds(provide(), DENSE)


@pytest.mark.parametrize(("before", "length"), [(0, 3000), (8, 3000), (8, 100_000)], ids=["shorter", "earlier", "more"])
def test_a_range_other_than_was_asked_for_is_used_as_far_as_it_goes(hub, before, length):
    def other_range(request):
        start = max(request.start - before, 0)
        data = request.whole[start : start + length]
        return request.reply(
            206, data, {"Content-Range": f"bytes {start}-{start + len(data) - 1}/{len(request.whole)}"}
        )

    hub.on_download = other_range
    assert holds(provide(), DENSE) and not hub.waits


def test_a_hub_that_never_answers_is_given_up(hub, monkeypatch):
    hf_hub_download(NAME, "model.safetensors.index.json")
    file = HubFile.find(NAME, "model-00001-of-00003.safetensors")
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 0.02)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        point_client_at(url, hub.cache, monkeypatch)
        with pytest.raises(PluginError, match=r"cannot be had from Hugging Face .*timed out"):
            WithoutExperts(Location(NAME), file.commit).provide()
        with pytest.raises(PluginError, match="timed out"):
            dataclasses.replace(file, url=url).read(0, 8)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: os.truncate(path, 1000),
        lambda path: os.truncate(path, 0),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.write_bytes(path.read_bytes().replace(b"F32", b"I32", 1)),
        lambda path: path.unlink(),
    ],
    ids=["cut", "empty", "a-weight", "a-type", "gone"],
)
def test_a_harmed_part_is_fetched_again_and_no_other(hub, harm):
    harm(min(provide().glob("*.safetensors")).resolve())
    hub.sent.clear()
    assert holds(provide(), DENSE) and sum(hub.sent) < DENSE_BYTES / 2


def test_a_cut_shard_in_the_cache_is_to_be_downloaded_again(hub):
    os.truncate(hf_hub_download(NAME, "model-00001-of-00003.safetensors"), 5000)
    with pytest.raises(PluginError, match=f"is damaged: .* `hf download {NAME} model-00001.* --force-download"):
        provide()


def parts(hub):
    return set(hub.cache.glob("*/without-experts/parts/*"))


def test_parts_last_as_long_as_the_cache_has_their_commit(hub):
    old_view = provide()
    old_parts, snapshot = parts(hub), Location(NAME).folder()
    changed = {name: -tensor for name, tensor in layer(0).items()}
    hub.publish(NAME, checkpoint([changed | experts(0), *SHARDS[1:]]))
    assert holds(provide(), DENSE | changed) and holds(old_view, DENSE) and len(parts(hub)) == 3
    shutil.rmtree(snapshot)
    assert holds(provide(), DENSE | changed) and not old_view.exists()
    assert len(parts(hub)) == 2 and len(parts(hub) & old_parts) == 1


def test_a_layers_experts_are_kept_until_every_rank_has_released_them(hub, monkeypatch):
    ranks = [WithoutExperts(Location(NAME), hub.branches[NAME], lacking_layers=frozenset([1])) for _ in range(2)]
    views = [rank.provide() for rank in ranks]
    assert sum(hub.sent) < DENSE_BYTES + sum(tensor.nbytes for tensor in experts(1).values()) + 10_000
    ranks[0].release()
    assert holds(views[1], DENSE | experts(1)) and not views[0].exists()
    ranks[1].release()
    assert len(parts(hub)) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert holds(WithoutExperts(Location(NAME), hub.branches[NAME]).provide(), DENSE)


def test_a_stale_copy_that_the_index_assigns_elsewhere_is_not_fetched(hub):
    stale = {name: -tensor for name, tensor in layer(1).items()}
    hub.publish(NAME, checkpoint([SHARDS[0] | stale, *SHARDS[1:]]))
    view = provide()
    assert holds(view, DENSE) and sum(len(load_file(path)) for path in view.glob("*.safetensors")) == len(DENSE)


@pytest.mark.filterwarnings("ignore:`huggingface_hub` cache-system uses symlinks")
@pytest.mark.parametrize("number", [errno.EPERM, errno.EOPNOTSUPP])
def test_a_cache_on_a_drive_with_no_links(hub, number, monkeypatch):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "symlink", refuse)
    hf_hub_download(NAME, "model-00001-of-00003.safetensors")
    assert holds(provide(), DENSE | experts(0))
    assert holds(provide(lacking_layers=frozenset([1])), DENSE | experts(0) | experts(1))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert holds(provide(), DENSE | experts(0)) and not parts(hub)


def test_a_revision_that_is_gone(hub):
    hf_hub_download(NAME, "config.json", revision=(commit := hub.branches[NAME]))
    del hub.commits[NAME, commit]
    with pytest.raises(PluginError, match="has no such revision"):
        provide(commit)


def test_other_bytes_than_were_asked_for(hub):
    hub.on_download = fail_from(
        0, lambda request: request.reply(206, bytes(PIECE), {"Content-Range": "bytes 0-4095/9"})
    )
    with pytest.raises(PluginError, match="arrived as 'bytes 0-4095/9' in place of"):
        provide()


@pytest.mark.parametrize(
    "header", [[1], {"a": 1}, {"a": {"data_offsets": ["a", "b"]}}, {"a": {"data_offsets": [0, 9]}}, None]
)
def test_a_damaged_header(hub, header):
    text = json.dumps(header).encode()
    hub.publish(
        NAME, {"config.json": b"{}", "model.safetensors": struct.pack("<Q", len(text) if header else 2**60) + text}
    )
    with pytest.raises(PluginError, match="has a damaged safetensors file"):
        provide()


def test_offline_with_nothing_cached(hub, monkeypatch):
    hf_hub_download(NAME, "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PluginError, match="is not in the cache, and HF_HUB_OFFLINE is set"):
        provide()


def test_too_little_disk_is_found_first(hub, monkeypatch):
    monkeypatch.setattr(without_experts, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000)))
    with pytest.raises(PluginError, match=r"need 0\.1 MiB more, but the drive .* --download-dir"):
        provide()
    assert sum(hub.sent) < 3000


def test_progress_is_logged(hub, monkeypatch, log):
    monkeypatch.setattr(without_experts, "_SECONDS_BETWEEN_LINES", 0.001)
    assert provide() and " of 0.1 MiB, at " in log.text


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("model.layers.3.mlp.experts.17.gate_proj.weight_scale_inv", "model"),
        ("model.language_model.layers.3.mlp.experts.gate_up_proj", "model"),
        ("model.language_model.layers.3.experts.down_proj", "model"),
        ("language_model.model.layers.3.feed_forward.experts.down_proj", "model"),
        ("model.layers.3.mlp.experts.gate_up_proj_blocks", "model"),
        ("model.layers.3.block_sparse_moe.experts.0.w3.qweight", "model"),
        ("model.layers.3.block_sparse_moe.input_linear.weight", "model"),
        ("model.layers.3.moe.up_proj.weight", "model"),
        ("backbone.layers.3.mixer.experts.1.up_proj.weight", "model"),
        ("layers.3.ffn.experts.1.w2.scale", "model"),
        ("model.layers.4.mlp.experts.0.up_proj.weight", "draft"),
        ("mtp.layers.0.mlp.experts.0.up_proj.weight", "draft"),
        ("mtp.0.ffn.experts.0.w1.weight", "draft"),
        ("model.layers.3.mlp.shared_experts.up_proj.weight", "dense"),
        ("model.layers.3.mlp.up_proj.weight", "dense"),
        ("model.layers.3.moe.gate.weight", "dense"),
        ("model.layers.3.shared_mlp.input_linear.weight", "dense"),
        ("model.layers.3.mlp.experts.e_score_correction_bias", "dense"),
        ("model.layers.3.self_attention.experts.0.w1.weight", "dense"),
        ("model.vision_tower.layers.3.mlp.experts.0.up_proj.weight", "dense"),
        ("model.layers.3.mlp.experts.w2_weight", "dense"),
    ],
)
def test_names(name, kind):
    assert ("draft" if draft_layer(name, 4) else "model" if is_surely_routed(name) else "dense") == kind
