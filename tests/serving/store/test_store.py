"""--moe-store and --moe-ram, from a first start to a restart, and what can go wrong between them."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
import torch

from moe_plugin.backends.base import Options
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.host import memory
from moe_plugin.host.cores import Cores
from moe_plugin.host.tiers import runnable_tiers
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.store import layers as stored_layers
from moe_plugin.serving.store import paging
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.store import entry, layer_file, upkeep
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from support.models.checkpoints import DIALECTS
from support.oracle import same_bits
from support.processes import in_fresh_process
from support.serving.scraping import once
from support.serving.stores import Drive, Model, closed_entries, command, flip_a_bit, serve_until_killed, settle


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


def agree(model, layers, **settings):
    expected = model.checkpoint.serve(**settings)(*model.batch)
    return all(same_bits(layer(*model.batch), expected) for layer in layers)


def once_closed(model):
    return closed_entries(model.store)


def listed(model):
    return command("list", model.store)[1]["entries"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_restart_reads_and_packs_nothing_and_gives_the_same_bits(dialect, tmp_path, monkeypatch):
    model = Model(tmp_path, dialect)
    expected = model.checkpoint.serve()(*model.batch)
    assert all(same_bits(layer(*model.batch), expected) for layer in model.serve(ram="70%")) and model.found == 0
    monkeypatch.setattr(stored_layers, "records", None)
    model.checkpoint.tensors = {key: torch.zeros_like(each) for key, each in model.checkpoint.tensors.items()}
    assert all(same_bits(layer(*model.batch), expected) for layer in model.serve()) and model.found == 3


def test_the_key_leaves_out_threads_tier_nodes_engine_and_precision(tmp_path, pretend_cores):
    model = Model(tmp_path, "awq")
    model.serve(threads=1)
    options = Options("precise", runnable_tiers()[-1].name, 3, cores=Cores(((0,), (1,), (2,)), nodes=(0, 0, 1)))
    layers = model.serve(options=options, names="language_model.layers.{}.moe", ram="70%")
    assert model.found == 3 and agree(model, layers, precision="precise", isa=options.isa)


@pytest.mark.parametrize(
    "change",
    [
        {"quantize": "int8"},
        {"shard": {"tp_rank": 1, "tp_size": 2}},
        {"shard": {"expert_ids": (3, 4, 5), "total_experts": 6}},
        {"shard": {"is_dummy": True}},
    ],
    ids=str,
)
def test_the_key_covers_the_quantization_and_the_share(change, tmp_path):
    model = Model(tmp_path, "bf16")
    for arguments, found in (({}, 0), (change, 0), ({}, 3), (change, 3)):
        model.serve(**arguments)
        assert model.found == found
    assert len(list(model.store.iterdir())) == 2


def test_layers_with_one_number_are_told_apart_and_a_draft_is_not_stored(model):
    model.serve(names="model.layers.4.mlp.experts")
    assert [path.name for path in model.files] == ["layer-4.experts", "layer-4_2.experts", "layer-4_3.experts"]
    assert agree(model, model.serve(shard={"is_draft": True})) and len(model.files) == 3


def test_fp32_weights_are_packed_again_for_an_engine_that_rounds_them_otherwise(tmp_path):
    model = Model(tmp_path, "bf16")
    model.checkpoint.tensors = {key: each.float() for key, each in model.checkpoint.tensors.items()}
    for dtype, format in ((torch.bfloat16, "bf16"), (torch.float16, "fp16")):
        for found in (0, 3):
            layers = model.serve(shard={"quantization": Quantization({}, dtype)})
            assert layers[0].kernel.startswith(f"{format}/") and model.found == found


def test_a_checkpoint_that_is_changed_in_place_is_packed_again_though_it_keeps_size_and_date(model, log):
    old, status = model.serve(), model.weights.stat()
    expected = old[0](*model.batch)
    model.weights.write_bytes(b"changed")
    os.utime(model.weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    model.checkpoint.tensors = {key: each.flip(0) for key, each in model.checkpoint.tensors.items()}
    assert listed(model)[0]["state"] == "stale"
    assert agree(model, new := model.serve()) and model.found == 0 and len(model.files) == 6
    assert "a checkpoint that has changed since, and is kept" in log.text
    assert same_bits(old[2](*model.batch), expected) and not same_bits(new[0](*model.batch), expected)


@pytest.mark.parametrize("is_restart", [False, True])
def test_a_checkpoint_that_changes_while_it_loads_is_an_error(model, is_restart):
    if is_restart:
        model.serve()
    loader = model.declare()
    model.weights.write_bytes(b"other weights")
    with pytest.raises(PluginError, match=r"changed while it was loading\. Start the server again"):
        model.load(loader)


def test_weights_that_are_downloaded_after_the_model_is_declared(model):
    model.weights.unlink()
    with pytest.raises(PluginError, match=r"cannot find the weights of .* Serve the model from a folder"):
        model.serve()
    loader = model.declare()
    model.weights.write_bytes(b"weights")
    assert agree(model, model.load(loader)) and agree(model, model.serve()) and model.found == 3


def test_a_layer_of_another_layout_is_packed_again_but_not_pruned(model, monkeypatch, log):
    with monkeypatch.context() as other_release:
        for module in (layer_file, stored_layers):
            other_release.setattr(module, "LAYOUT_VERSION", 1000)
        model.serve()
    assert once_closed(model)[0]["state"] == "stale"
    assert command("prune", model.store)[1]["freed_bytes"] == 0
    assert agree(model, model.serve()) and model.found == 0 and "a release with another layout" in log.text


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: os.truncate(path, path.stat().st_size + 9),
        lambda path: flip_a_bit(path, 3),
        lambda path: flip_a_bit(path, -1),
        lambda path: flip_a_bit(path, -50),
    ],
    ids=["deleted", "empty", "halved", "a-byte-short", "longer", "start", "length", "checksums"],
)
def test_only_a_harmed_layer_is_packed_again(model, harm):
    model.pack()
    harm(model.files[1])
    assert agree(model, model.serve()) and model.found == 2


def test_a_damaged_expert_stops_one_start_and_the_next_mends_it(model):
    model.pack()
    flip_a_bit(model.files[1], PAGE_BYTES + 1000)
    layers = model.serve()
    with pytest.raises(RuntimeError, match="expert 0 fails its checksum"):
        agree(model, layers)
    assert agree(model, model.serve()) and model.found == 2


def test_damage_that_a_running_server_finds_costs_the_next_start_no_failure(model, monkeypatch):
    drive = Drive(monkeypatch)
    drive.running.clear()
    running = model.serve()
    flip_a_bit(model.files[1], PAGE_BYTES + 1000)
    drive.running.set()
    settle(running[0].on_host.pager)
    assert agree(model, model.serve()) and model.found == 2


def test_a_damaged_file_that_another_server_removes_during_a_start(model, monkeypatch):
    model.pack()
    damaged = model.files[1]
    os.truncate(damaged, 5000)
    loader = model.declare()

    def stat_then_remove(path, stock=Path.stat, **options):
        status = stock(path, **options)
        if path == damaged:
            path.unlink()
        return status

    with monkeypatch.context() as other_server:
        other_server.setattr(Path, "stat", stat_then_remove)
        loader.prepare()
    assert agree(model, model.load(loader)) and model.found == 2


@pytest.mark.parametrize(
    "point", [pytest.param(("fsync", 1), marks=pytest.mark.exhaustive), ("replace", 2), ("records", 5)], ids=str
)
def test_a_kill_during_the_first_start(model, point):
    with pytest.raises(BrokenProcessPool):
        in_fresh_process(serve_until_killed, model.folder.parent, *point)
    assert len(list(model.store.glob("*/*.partial"))) == 1
    assert agree(model, model.serve()) and model.found == min(point[1] - 1, 1)
    assert not list(model.store.glob("*/*.partial")) and command("verify", model.store)[0] == 0


def test_servers_that_start_at_once_write_each_layer_once(model, monkeypatch):
    written, stock = [], layer_file.write
    monkeypatch.setattr(layer_file, "write", lambda path, *rest: (written.append(path), stock(path, *rest)))
    with ThreadPoolExecutor(3) as executor:
        servers = list(executor.map(model.load, [model.declare() for _ in range(3)]))
    assert sorted(written) == model.files and all(agree(model, layers) for layers in servers)


def test_an_entry_that_is_pruned_while_a_writer_waits_is_made_again(tmp_path):
    def write():
        with entry.writing(folder):
            (folder / "layer-0.experts").touch()

    folder = tmp_path / "entry"
    with ThreadPoolExecutor(1) as executor:
        with entry.writing(folder):
            waiting = executor.submit(write)
            time.sleep(0.1)
            folder.rename(tmp_path / "removed")
        waiting.result()
    assert (folder / "layer-0.experts").exists()


def test_a_writer_that_never_ends_is_an_error(model, monkeypatch):
    model.serve()
    (folder := model.files[0].parent).joinpath(model.files[0].name).unlink()
    monkeypatch.setattr(entry, "_LOCK_SECONDS", 0.1)
    with entry.writing(folder), ThreadPoolExecutor(1) as executor, pytest.raises(PluginError, match="another process"):
        executor.submit(model.serve).result()


def test_too_little_disk_is_found_before_any_weight_is_read(model, monkeypatch):
    monkeypatch.setattr(entry, "free_bytes", lambda _: 1 << 20)
    with pytest.raises(PluginError, match=r"needs 1.9 MiB more, but its drive has 1.0 MiB free. Free some"):
        model.declare().prepare()


def test_a_disk_that_fills_up_meanwhile_leaves_no_partial_file(model):
    loader, limits = model.declare(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(PluginError, match=r"cannot write to --moe-store .* Free some space"):
            model.load(loader)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(model.store.glob("*/layer*")) and agree(model, model.serve())


def test_a_read_only_store_serves_what_it_has_and_refuses_the_rest(model, monkeypatch, log):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    model.serve()
    monkeypatch.setattr(paging, "SAVE_SECONDS", 0)
    for owner, name in ((Path, "mkdir"), (os, "utime"), (layer_file, "replacing")):
        monkeypatch.setattr(owner, name, refuse)
    assert agree(model, layers := model.serve())
    once(bool, lambda: "the next start will not know the hot experts" in log.text)
    with pytest.raises(PluginError, match=r"\(Read-only file system\). Choose a folder that this user can write to"):
        model.declare(shard={"tp_size": 2}).prepare()
    assert agree(model, layers)


def test_a_store_that_is_a_file(model):
    model.store.write_text("notes")
    with pytest.raises(PluginError, match=r"cannot write to --moe-store .* Choose a folder"):
        model.declare().prepare()
    assert model.store.read_text() == "notes"


def test_a_file_system_without_direct_io_serves_with_a_warning(model, monkeypatch, log):
    def without_direct_io(descriptor, operation, flags, stock=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return stock(descriptor, operation, flags)

    monkeypatch.setattr(fcntl, "fcntl", without_direct_io)
    assert agree(model, model.serve(ram="70%")) and "has no direct I/O" in log.text


@pytest.mark.parametrize("ram", ["0", "0.5M", "60%"])
def test_a_budget_below_one_step_is_refused_before_any_weight_is_read(model, ram):
    with pytest.raises(OutOfMemoryError, match=f"--moe-ram {ram} is .* the experts of one step need 2 MiB. Raise it"):
        model.declare(shard={"top_k": 2}, ram=ram).prepare()
    assert not model.store.exists()


@pytest.mark.parametrize(("ram", "ranks", "slots"), [("100%", 1, 9), ("80%", 2, 7), ("1.3M", 1, 6), ("2.6M", 2, 6)])
def test_the_budget_bounds_the_slots_and_the_ring_together(model, ram, ranks, slots):
    pager = model.serve(ram=ram, options=Options(ranks_on_host=ranks))[0].on_host.pager
    assert sum(pages.size for pages in pager.pages) == slots * pager.files[0].record_bytes


def test_auto_takes_what_the_engine_and_the_reserve_leave(model, monkeypatch, log):
    monkeypatch.setattr(memory, "available_bytes", lambda: (512 + 100 + 30 << 20) + 1_400_000)
    engine, options = EngineDevice(ram_needs=lambda: {"KV cache": 100 << 20}), Options(batch_tokens=1)
    loader = model.declare(engine=engine, options=options)
    with pytest.raises(OutOfMemoryError, match=r"auto leaves .* 100.0 MiB KV cache .* raise the container's limit"):
        loader.prepare(dense_bytes=31 << 20)
    loader.prepare(dense_bytes=30 << 20)
    for layer in loader.layers:
        model.checkpoint.load(layer)
    loader.report()
    assert "RAM has slots for 4 of 9 experts, and 2 more" in log.text


def test_a_size_that_is_not_available_is_refused_and_without_a_store_one_is_offered(model, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 1 << 20)
    with pytest.raises(OutOfMemoryError, match=r"--moe-ram 9G need 1.9 MiB .* or lower it"):
        model.declare(ram="9G").prepare()
    with pytest.raises(OutOfMemoryError, match="add --moe-store DIR"):
        model.declare(store=None).prepare()


def test_what_the_monitor_says_of_the_disk(model):
    layers, monitor = model.serve(ram="70%"), Monitor(0)
    monitor.attach(layers, "0")
    settle(layers[0].on_host.pager)
    size, record = layers[0].expert_bytes, layers[0].on_host.file.record_bytes
    assert monitor.held() == {"cpu": 4 * size, "gpu": 0, "disk": 9 * size} and monitor.usage().disk_bytes == 4 * record
    x, ids, weights = model.batch
    monitor.watching(layers[2])(x, torch.tensor([[0, 2]]).expand_as(ids), weights)
    usage = monitor.usage()
    assert (usage.missed_routes, usage.disk_bytes) == (5, 5 * record) and "50% came from disk" in usage.describe(1)


def test_list_and_verify(model):
    layers = model.serve()
    (found,) = listed(model)
    assert found["bytes"] == sum(path.stat().st_size for path in model.files)
    expected = {"model": str(model.folder), "format": "int4", "layers": 3, "state": "current", "in_use": True}
    assert expected.items() <= found.items()
    status, report = command("verify", model.store)
    assert (status, report["entries"][0]["checked_bytes"]) == (0, 3 * layers[0].on_host.file.nbytes)
    settle(layers[0].on_host.pager)
    flip_a_bit(model.files[2], PAGE_BYTES + layers[0].on_host.file.nbytes - 1)
    os.truncate(model.files[0], 5000)
    status, report = command("verify", model.store, found["name"])
    first, second = report["entries"][0]["problems"]
    assert status == 1 and "is truncated or damaged" in first and "expert 2 fails its checksum" in second
    assert agree(model, model.serve()) and model.found == 1


def test_verify_reports_a_file_that_a_server_removes_meanwhile_and_goes_on(model, monkeypatch):
    model.pack()
    second = model.files[1]

    def check_then_remove(file, stock=upkeep.pager.check):
        stock(file)
        second.unlink(missing_ok=True)

    monkeypatch.setattr(upkeep.pager, "check", check_then_remove)
    status, report = command("verify", model.store)
    (verdict,) = report["entries"]
    (problem,) = verdict["problems"]
    assert status == 1 and f"{second} was removed while" in problem
    assert verdict["checked_bytes"] == 2 * layer_file.LayerFile(model.files[0]).nbytes


def test_prune_spares_what_is_in_use_or_current_and_all_that_is_not_the_stores(model, tmp_path):
    layers = model.serve()
    folder = model.files[0].parent
    shutil.copytree(folder, tmp_path / "elsewhere")
    (model.store / "link-0123456789abcdef").symlink_to(tmp_path / "elsewhere")
    (model.store / "photos-0123456789abcdef").mkdir()
    others = [model.store / "notes", folder / "notes", folder / "layer-9.experts"]
    others.append(model.store / "photos-0123456789abcdef/layer-1.experts")
    for path in others:
        path.write_text("someone else's")

    def outcomes(*words):
        return [each["outcome"] for each in command("prune", model.store, *words)[1]["entries"]]

    assert outcomes("--all") == ["in use"] and agree(model, layers)
    del layers
    once_closed(model)
    (folder / f"layer-1.experts.{'0' * 32}.partial").write_bytes(layer_file.MAGIC)
    assert (outcomes(), outcomes("--unused-days", 1), len(list(folder.glob("layer-[012].experts")))) == (
        ["cleaned"],
        ["kept"],
        3,
    )
    model.weights.unlink()
    assert outcomes() == ["kept"] and len(list(folder.glob("layer-[012].experts"))) == 3
    assert outcomes("--stale") == ["removed"] and outcomes() == []
    assert sorted(folder.iterdir()) == sorted(others[1:3]) and all(path.exists() for path in others)
    assert len(list((tmp_path / "elsewhere").glob("*.experts"))) == 3


def test_a_trailer_is_read_again_before_its_file_is_pruned(model, monkeypatch):
    model.serve()
    once_closed(model)
    reads = Counter()

    def garbling(descriptor, size, offset, stock=os.pread):
        """Garbles the first of each two reads of a file's start."""
        reads[offset] += 1
        return bytes(size) if offset == 0 and reads[offset] % 2 else stock(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", garbling)
    assert command("prune", model.store)[1]["freed_bytes"] == 0 and reads[0] >= 6
    os.truncate(model.files[0], 5000)
    assert command("prune", model.store)[1]["freed_bytes"] == 5000


def test_prune_by_name_or_by_age(model, monkeypatch):
    for size in (1, 2, 4):
        model.serve(shard={"tp_size": size})
    first, second, third = (each["name"] for each in once_closed(model))
    for path in (model.store / second).iterdir():
        os.utime(path, (0, 0))
    assert command("prune", model.store, first)[1]["freed_bytes"] > 0
    command("prune", model.store, "--unused-days", 30)
    monkeypatch.setenv("MOE_PLUGIN_STORE", str(model.store))
    assert (
        [each["name"] for each in command("list")[1]["entries"]] == [third] == [p.name for p in model.store.iterdir()]
    )
    assert command("prune", model.store, "../model")[0] == 2 == command("list", model.store / "none")[0]
