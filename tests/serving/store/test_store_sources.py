"""How a store knows its checkpoint: what costs nothing, what is never missed, and what is kept."""

import errno
import functools
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from moe_plugin.checkpoint.location import Location
from moe_plugin.storage.layout import PAGE_BYTES
from moe_plugin.storage.store import hashes, privacy
from moe_plugin.util.errors import PluginError
from support.models.mock_hub import mock_hub
from support.serving.start_files import INDEX, LAYER_BYTES, LAYERS, checkpoint, write_folder
from support.serving.starts import Start
from support.serving.stores import closed_entries, command, flip_a_bit

NAME, SHARD = "made-up/model", "model-1.safetensors"
FILES, TUNED = checkpoint(0), checkpoint(1)
ONE_BYTE_CHANGED = FILES[SHARD][:-2] + bytes([FILES[SHARD][-2] ^ 64]) + FILES[SHARD][-1:]
WITH_NAN = FILES[SHARD][:-2] + b"\xff\xff"
WITH_ZEROS = FILES["model-0.safetensors"][:-5000] + bytes(5000)


@functools.cache
def outputs_of(**changed):
    """What the files give with no store. Keywords name the shards that differ."""
    with tempfile.TemporaryDirectory() as folder:
        return Start(write_folder(Path(folder), FILES | changed)).outputs


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", FILES)


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.publish(NAME, FILES)
        yield hub


def layer_files(store):
    return sorted(store.glob("*/*.experts"))


def states(store):
    return sorted(entry["state"] for entry in command("list", store)[1]["entries"])


def delete_the_download(hub):
    shutil.rmtree(hub.cache)
    hub.sent.clear()


def is_whole_and_right(start):
    return start.found == LAYERS and start.outputs == outputs_of()


def overwrite(path, data):
    """Keeps the file's date, as `cp -p` of an older file would."""
    path.write_bytes(data)
    os.utime(path, (0, 0))


def without_links(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "symlink", refuse)


pytestmark = pytest.mark.filterwarnings("ignore:`huggingface_hub` cache-system uses symlinks")


def test_a_folder_may_be_touched_moved_copied_and_added_to(folder, store, tmp_path):
    Start(folder, store)
    unrelated = ("README.md", "lora/adapter_model.safetensors", "adapter_model.safetensors", "optimizer.pt")
    write_folder(folder, dict.fromkeys(unrelated, b"unrelated") | {"config.json": b'{"rope_theta": 5}'})
    write_folder(folder, {"model-head.safetensors": TUNED["model-head.safetensors"], SHARD: FILES[SHARD]})
    assert is_whole_and_right(Start(folder, store))
    copy = shutil.copytree(folder, tmp_path / "copy")
    shutil.rmtree(folder)
    assert is_whole_and_right(Start(copy, store)) and states(store) == ["current"]


def test_files_are_hashed_once_for_all_ranks_and_starts(folder, store, monkeypatch):
    read = []
    monkeypatch.setattr(hashes, "sha256_of", lambda path, stock=hashes.sha256_of: read.append(path) or stock(path))
    for layers in ([0], [1, 2], range(LAYERS)):
        Start(folder, store, layers=layers)
    assert len(read) == LAYERS


@pytest.mark.parametrize("has_times", [True, False])
def test_changed_weights_get_an_entry_of_their_own_and_the_old_one_is_kept(folder, store, has_times, monkeypatch):
    if not has_times:
        monkeypatch.setattr(hashes, "stamp_of", lambda path: (path.stat().st_size, 0, 0))
    changed = ONE_BYTE_CHANGED if has_times else TUNED[SHARD]
    Start(folder, store)
    overwrite(folder / SHARD, changed)
    assert Start(folder, store).outputs == outputs_of(**{SHARD: changed}) != outputs_of()
    closed_entries(store)
    assert command("prune", store)[1]["freed_bytes"] == 0 and states(store) == ["current", "stale"]
    overwrite(folder / SHARD, FILES[SHARD])
    assert is_whole_and_right(Start(folder, store))


def test_an_index_that_assigns_an_expert_elsewhere_is_a_change(folder, store):
    Start(folder, store)
    (folder / INDEX).write_bytes(FILES[INDEX].replace(SHARD.encode(), b"model-2.safetensors", 1))
    assert Start(folder, store).found == 0


@pytest.mark.parametrize("kind", ["hub", "mirror", "made-up-etags", "no-links"])
def test_a_new_model_card_costs_nothing_and_new_weights_are_seen(hub, store, kind, monkeypatch, log):
    hub.redirects = kind in ("hub", "no-links")
    if kind == "made-up-etags":
        hub.etag_of = lambda digest: digest[:12]
    if kind == "no-links":
        without_links(monkeypatch)
    Start(NAME, store)
    delete_the_download(hub)
    assert states(store) == ["current"]
    hub.commits.clear()  # as when a repository's history is squashed
    stored = hub.publish(NAME, FILES | {"README.md": b"new", "config.json": b"{}"})
    assert is_whole_and_right(Start(NAME, store)) and sum(hub.sent) < LAYER_BYTES
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert is_whole_and_right(Start(NAME, store)) and states(store) == ["current"]
    hub.publish(NAME, FILES | {SHARD: ONE_BYTE_CHANGED})
    assert Start(NAME, store).outputs == outputs_of(**{SHARD: ONE_BYTE_CHANGED})
    assert f"add --revision {stored}" in log.text and is_whole_and_right(Start(NAME, store, stored))


def test_with_the_download_kept_a_new_model_card_fetches_no_weight(hub, store):
    Start(NAME, store)
    hub.publish(NAME, FILES | {"README.md": b"new"})
    hub.sent.clear()
    assert is_whole_and_right(Start(NAME, store)) and not hub.sent


def test_the_same_weights_under_another_name_or_in_another_cache(hub, folder, store, tmp_path):
    Start(folder, store)
    hub.publish("other/name", FILES)
    assert is_whole_and_right(Start("other/name", store, download_folder=str(tmp_path / "downloads")))
    assert sum(hub.sent) < LAYER_BYTES


def test_a_hub_that_cannot_say_what_a_new_commit_has_costs_no_download(hub, store, monkeypatch):
    Start(NAME, store)
    stored = hub.branches[NAME]
    delete_the_download(hub)
    hub.publish(NAME, FILES | {"README.md": b"new"})
    snapshot_download(NAME, allow_patterns="config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(PluginError, match=f"the store cannot tell .* --revision {stored}"):
        Start(NAME, store)


@pytest.mark.parametrize("how", ["copied over", "replaced", "copied over before a new commit"])
def test_weights_that_are_put_into_the_cache_are_served_until_it_is_emptied(hub, store, how, log):
    Start(NAME, store)
    path = Location(NAME).folder() / SHARD
    if how == "replaced":
        path.unlink()
    overwrite(path, TUNED[SHARD])
    if how == "copied over before a new commit":
        hub.publish(NAME, FILES | {"README.md": b"new"})
    assert Start(NAME, store).outputs == outputs_of(**{SHARD: TUNED[SHARD]})
    assert "Unless you have edited it, it is damaged" in log.text
    delete_the_download(hub)
    assert is_whole_and_right(Start(NAME, store))


def test_a_download_that_arrived_damaged_is_not_packed_and_the_remedy_works(hub, store):
    hub.on_download = lambda request: request.whole == FILES["model-0.safetensors"] and request.reply(200, WITH_ZEROS)
    with pytest.raises(PluginError, match=r"model-0\.safetensors does not have the hash .* Download it again") as error:
        Start(NAME, store)
    assert not layer_files(store)
    hub.on_download = lambda _: None
    subprocess.run(str(error.value).split("`")[1], shell=True, check=True, capture_output=True)
    assert Start(NAME, store).outputs == outputs_of()


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("download", f"{SHARD} is damaged: .* Download it again"),
        ("publisher", "The download is sound, so the weights were published that way"),
        ("unknown", "badly quantized or damaged. Compare its files"),
    ],
)
def test_a_start_that_finds_a_nan_keeps_nothing_and_blames_only_what_is_shown(hub, folder, store, cause, message):
    if cause == "publisher":
        hub.publish(NAME, FILES | {SHARD: WITH_NAN})
    else:
        overwrite((folder if cause == "unknown" else Path(snapshot_download(NAME))) / SHARD, WITH_NAN)
    with pytest.raises(PluginError, match=f"is NaN or infinite. .*{message}") as error:
        Start(folder if cause == "unknown" else NAME, store)
    assert ("again" in str(error.value)) == (cause == "download") and not list(store.iterdir())


def test_an_entry_says_when_it_is_incomplete(hub, store):
    Start(NAME, store, until=SHARD)
    (listing,) = command("list", store)[1]["entries"]
    status, report = command("verify", store)
    assert (listing["state"], listing["missing_layers"], status) == ("incomplete", 2, 1)
    assert "it lacks 2 of its layers" in report["entries"][0]["problems"][0]
    closed_entries(store)
    assert command("prune", store)[1]["freed_bytes"] == 0
    assert Start(NAME, store).found == 1 and states(store) == ["current"] and command("verify", store)[0] == 0
    layer_files(store)[2].unlink()
    next(store.glob("*/record")).write_text("damaged")
    assert states(store) == ["incomplete"] and Start(NAME, store).found == 2


def test_a_pipeline_stage_that_wrote_nothing_leaves_the_entry_incomplete(folder, store):
    Start(folder, store, layers=[2], until=SHARD)
    Start(folder, store, layers=[0, 1])
    assert states(store) == ["incomplete"]


@pytest.mark.parametrize("of", ["another layer", "another model"])
def test_a_file_under_anothers_name_is_reported_and_packed_again(folder, store, of, tmp_path):
    Start(folder, store)
    Start(write_folder(tmp_path / "tuned", TUNED), tmp_path / "other")
    first, second, _ = layer_files(store)
    second.unlink()
    shutil.copyfile(first if of == "another layer" else layer_files(tmp_path / "other")[1], second)
    assert states(store) == ["damaged"] and command("verify", store)[0] == 1
    start = Start(folder, store)
    assert start.found == 2 and start.outputs == outputs_of()


def test_a_damaged_layer_is_mended_by_fetching_that_layer_which_is_then_freed(hub, store):
    Start(NAME, store)
    delete_the_download(hub)
    Start(NAME, store)
    parts = set(hub.cache.rglob("parts/*"))
    closed_entries(store)
    flip_a_bit(layer_files(store)[1], PAGE_BYTES + 5)
    assert command("verify", store)[0] == 1 and states(store) == ["incomplete"]
    hub.sent.clear()
    assert Start(NAME, store).outputs == outputs_of() and LAYER_BYTES < sum(hub.sent) < 1.1 * LAYER_BYTES
    assert set(hub.cache.rglob("parts/*")) == parts and states(store) == ["current"]


def test_a_fetched_layer_that_differs_from_the_lost_one_is_dropped(hub, store):
    def garble(request):
        span = f"bytes {request.start}-{request.start + request.size - 1}/{len(request.whole)}"
        return request.size == LAYER_BYTES and request.reply(206, bytes(request.size), {"Content-Range": span})

    Start(NAME, store)
    delete_the_download(hub)
    layer_files(store)[1].unlink()
    hub.on_download = garble
    with pytest.raises(PluginError, match="are not those that the store had before"):
        Start(NAME, store)
    hub.on_download = lambda _: None
    assert Start(NAME, store).outputs == outputs_of()


@pytest.fixture
def public():
    """A folder that any user may enter, unlike pytest's own."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(umask)


def modes(store):
    return {stat.S_IMODE(path.stat().st_mode) for path in (*store.iterdir(), *layer_files(store))}


@pytest.mark.parametrize(
    ("path", "mode", "expected"),
    [
        (SHARD, 0o644, {0o755, 0o644}),
        (SHARD, 0o600, {0o700, 0o600}),
        (SHARD, 0o640, {0o750, 0o640}),
        ("..", 0o700, {0o700, 0o600}),
    ],
)
@pytest.mark.parametrize("is_later", [False, True])
def test_an_entry_is_as_private_as_its_source(public, path, mode, expected, is_later):
    folder, store = write_folder(public / "home" / "model", FILES), public / "store"
    if is_later:
        Start(folder, store)
    (folder / path).chmod(mode)
    Start(folder, store, until=None if is_later else SHARD)
    assert modes(store) == expected


def test_another_groups_file_and_a_link_to_a_private_one(public):
    file = write_folder(public / "blobs", {"blob": b""}) / "blob"
    (public / "link").symlink_to(file)
    file.parent.chmod(0o750)
    group = file.stat().st_gid
    assert [privacy.widest_mode([public / "link"], gid) for gid in (group, group + 1)] == [0o770, 0o700]
