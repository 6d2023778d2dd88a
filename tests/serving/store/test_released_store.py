"""Stores that the released commit's own code has written, which is taken from the repository's history."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from moe_plugin.checkpoint.location import Location
from moe_plugin.storage.store import hashes
from support.models.mock_hub import mock_hub
from support.serving.start_files import LAYER_BYTES, LAYERS, checkpoint, write_folder
from support.serving.starts import Start
from support.serving.stores import Model, closed_entries, command
from support.tools import ROOT, lacking

RELEASE = "3fcd916"
NAME, SHARD = "made-up/model", "model-1.safetensors"
FILES, TUNED = checkpoint(0), checkpoint(1)


@pytest.fixture(scope="module")
def released(tmp_path_factory, pytestconfig):
    work = tmp_path_factory.mktemp("released")
    archive = ["git", "-C", ROOT, "archive", "-o", work / "code.tar", RELEASE, "moe_plugin", "csrc", "tests/support"]
    if subprocess.run(archive, capture_output=True, check=False).returncode:
        lacking(f"commit {RELEASE}, which `git fetch --unshallow` brings,")
    with tarfile.open(work / "code.tar") as tar:
        tar.extractall(work / "code")
    for name in ("released_writer.py", "start_files.py"):
        shutil.copy(ROOT / "tests/support/serving" / name, work / "code")
    write_folder(work / "model", FILES)
    with mock_hub(work) as hub:
        commit = hub.publish(NAME, FILES)
        variables = os.environ | {"PYTHONPATH": f"{work}/code:{work}/code/tests"}
        writer = [sys.executable, work / "code/released_writer.py", work, str(pytestconfig.getoption("exhaustive"))]
        done = subprocess.run(writer, env=variables, cwd=work, stdout=subprocess.PIPE, check=True)
        yield SimpleNamespace(work=work, hub=hub, commit=commit, outputs=json.loads(done.stdout))


@pytest.fixture
def hub(released):
    """The hub at the released store's commit, with an empty cache."""
    shutil.rmtree(released.hub.cache, ignore_errors=True)
    released.hub.publish(NAME, FILES)
    released.hub.sent.clear()
    return released.hub


@pytest.fixture
def of_hub(released, tmp_path):
    return shutil.copytree(released.work / "of-hub", tmp_path / "store")


@pytest.fixture
def of_folder(released, tmp_path):
    return shutil.copytree(released.work / "of-folder", tmp_path / "store")


def layers_in(store):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in sorted(store.glob("*/*.experts"))}


def is_served_as_it_is(released, model, store, **options):
    before = layers_in(store)
    start = Start(model, store, **options)
    return start.found == LAYERS and start.outputs == released.outputs and layers_in(store) == before


def download():
    """Returns the snapshot, once it has every file."""
    Start(NAME)
    return Location(NAME).folder()


def test_a_folders_store_is_served_and_then_known_by_content(released, of_folder, tmp_path):
    assert command("prune", of_folder)[1]["freed_bytes"] == 0 and command("verify", of_folder)[0] == 0
    assert command("list", of_folder)[1]["entries"][0]["state"] == "current"
    assert is_served_as_it_is(released, released.work / "model", of_folder)
    assert is_served_as_it_is(released, write_folder(tmp_path / "copy", FILES), of_folder)


def test_what_it_rounded_to_int4_stays_so_and_a_lost_layer_is_rounded_anew(released, tmp_path):
    model = released.work / "model"
    store = shutil.copytree(released.work / "in-int4", tmp_path / "store")
    then = json.loads((released.work / "in-int4.json").read_text())
    now = Start(model, quantize="int4").outputs
    before = layers_in(store)
    start = Start(model, store, quantize="int4")
    assert start.found == LAYERS and start.outputs == then != now and layers_in(store) == before
    next(iter(before)).unlink()
    start = Start(model, store, quantize="int4")
    assert start.found == LAYERS - 1 and start.outputs == [now[0], *then[1:]]


@pytest.mark.parametrize("cache", ["kept", "copied", "deleted"])
@pytest.mark.parametrize("has_new_card", [False, True])
def test_a_hubs_store_is_served_whole(released, hub, of_hub, cache, has_new_card):
    if cache != "deleted":
        download()
    if cache == "copied":  # which gives each file a new time of change
        for blob in hub.cache.glob("*/blobs/*"):
            blob.chmod(0o644)
    if has_new_card:
        hub.publish(NAME, FILES | {"README.md": b"new"})
    hub.sent.clear()
    assert is_served_as_it_is(released, NAME, of_hub) and sum(hub.sent) < LAYER_BYTES
    shutil.rmtree(hub.cache)
    hub.publish(NAME, FILES | {"README.md": b"newer"})
    assert is_served_as_it_is(released, NAME, of_hub)


def test_it_is_served_read_only_with_no_hashing_and_offline(released, hub, of_hub, monkeypatch):
    download()
    stock = os.access
    monkeypatch.setattr(os, "access", lambda path, mode, **options: mode != os.W_OK and stock(path, mode, **options))
    monkeypatch.setattr(hashes, "sha256_of", None)
    assert is_served_as_it_is(released, NAME, of_hub)
    shutil.rmtree(hub.cache)
    Start(NAME, of_hub)
    monkeypatch.setattr(os, "access", stock)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert is_served_as_it_is(released, NAME, of_hub)


@pytest.mark.parametrize("how", ["a new commit", "copied into the cache"])
def test_other_weights_are_not_taken_for_it_and_do_not_replace_it(released, hub, of_hub, how):
    if how == "a new commit":
        hub.publish(NAME, FILES | {SHARD: TUNED[SHARD]})
    else:
        (download() / SHARD).write_bytes(TUNED[SHARD])
        os.utime(Location(NAME).folder() / SHARD, (0, 0))
    assert Start(NAME, of_hub).outputs == Start(NAME).outputs != released.outputs
    shutil.rmtree(hub.cache)
    closed_entries(of_hub)
    command("prune", of_hub)
    assert is_served_as_it_is(released, NAME, of_hub, revision=released.commit)


@pytest.mark.parametrize("harm", ["lost", "copied over"])
def test_a_harmed_layer_is_reported_and_mended_by_ranges(released, hub, of_hub, harm):
    first, second, _ = layers_in(of_hub)
    second.unlink()
    if harm == "copied over":
        shutil.copyfile(first, second)
    download()
    (listing,) = command("list", of_hub)[1]["entries"]
    assert listing["state"] == {"lost": "incomplete", "copied over": "damaged"}[harm]
    assert command("verify", of_hub)[0] == 1
    shutil.rmtree(hub.cache)
    start = Start(NAME, of_hub)
    assert start.outputs == released.outputs and start.found == {"lost": 2, "copied over": 1}[harm]
    assert not list(hub.cache.glob("*/snapshots/*/*.safetensors")) and is_served_as_it_is(released, NAME, of_hub)


def test_layers_that_change_places_once_it_has_a_record(released, of_folder):
    Start(released.work / "model", of_folder)
    first, second, _ = layers_in(of_folder)
    first.rename(of_folder / "aside")
    second.rename(first)
    (of_folder / "aside").rename(second)
    start = Start(released.work / "model", of_folder)
    assert start.found == 1 and start.outputs == released.outputs


@pytest.mark.exhaustive
def test_every_dialect_of_the_release(released):
    folders = list((released.work / "dialects").iterdir())
    assert len(folders) > 15
    for folder in folders:
        model = Model(folder, folder.name)
        served = model.serve()[0](*model.batch)
        assert model.found == 3 and served.equal(model.checkpoint.serve()(*model.batch)), folder.name
