"""Which tensors a checkpoint has, and which copy counts where its files hold several."""

import json

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save, save_file

from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.tensors import CheckpointTensors
from moe_plugin.serving.loading.tensor_stream import each_once
from moe_plugin.util.errors import PluginError
from support.models.mock_hub import mock_hub

INDEX = "model.safetensors.index.json"


def loaded(folder, shards, index=None):
    """What a model gets of shards that an engine reads in turn. Each tensor is one number."""
    for file, numbers in shards.items():
        save_file({name: torch.tensor(number) for name, number in numbers.items()}, folder / f"{file}.safetensors")
    if index:
        files = {name: f"{file}.safetensors" for name, file in index.items()}
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    read = [(name, torch.tensor(number)) for numbers in shards.values() for name, number in numbers.items()]
    return sorted((name, int(tensor)) for name, tensor in each_once(read, CheckpointTensors(Location(str(folder)))))


@pytest.mark.parametrize(("file", "value"), [("a", 1), ("b", 2)])
def test_the_copy_that_the_index_assigns_counts_whichever_comes_first(file, value, tmp_path):
    shards = {"a": {"twice": 1, "x": 5}, "b": {"twice": 2, "y": 6, "unlisted": 7}}
    expected = [("twice", value), ("unlisted", 7), ("x", 5), ("y", 6)]
    assert loaded(tmp_path, shards, {"twice": file, "x": "a", "y": "b"}) == expected


@pytest.mark.parametrize("index", [None, {"x": "a", "y": "b"}])
def test_copies_that_no_index_chooses_among_must_be_the_same(index, tmp_path):
    assert loaded(tmp_path, {"a": {"twice": 1}, "b": {"twice": 1}}, index) == [("twice", 1)]
    with pytest.raises(PluginError, match=r"differing copies of twice, .* a.safetensors or b.safetensors"):
        loaded(tmp_path, {"a": {"twice": 1}, "b": {"twice": 2}}, index)


def test_names_come_from_the_files_if_all_are_there_and_else_from_the_index(tmp_path):
    loaded(tmp_path, {"a": {"x": 1, "unlisted": 2}, "b": {"y": 3}}, {"x": "a", "y": "b"})
    assert set(CheckpointTensors(Location(str(tmp_path))).names()) == {"x", "y", "unlisted"}
    (tmp_path / "b.safetensors").unlink()
    assert set(CheckpointTensors(Location(str(tmp_path))).names()) == {"x", "y"}


@pytest.mark.parametrize("is_sharded", [True, False])
def test_names_are_known_before_the_engine_has_downloaded_any_weight(is_sharded, tmp_path):
    weights = save({"x": torch.ones(1 << 18)})
    index = json.dumps({"weight_map": {"x": "a.safetensors"}}).encode()
    files = {INDEX: index, "a.safetensors": weights} if is_sharded else {"model.safetensors": weights}
    with mock_hub(tmp_path) as hub:
        hub.publish("made-up/model", files | {"config.json": b"{}"})
        hf_hub_download("made-up/model", "config.json")
        assert list(CheckpointTensors(Location("made-up/model")).names()) == ["x"]
    assert not list(tmp_path.rglob("*.safetensors"))
    assert sum(hub.sent) == (0 if is_sharded else len(weights) - (4 << 18))  # the header alone


@pytest.mark.parametrize("lacks", ["has_ranges", "explains", "redirects"])
def test_names_are_known_from_a_mirror_too(lacks, tmp_path):
    with mock_hub(tmp_path) as hub:
        setattr(hub, lacks, False)
        hub.publish("made-up/model", {"model.safetensors": save({"x": torch.ones(1 << 18)}), "config.json": b"{}"})
        hf_hub_download("made-up/model", "config.json")
        assert list(CheckpointTensors(Location("made-up/model")).names()) == ["x"]


def test_an_index_that_names_an_impossible_file_is_left_for_the_engine_to_report(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "x" * 300}}))
    assert CheckpointTensors(Location(str(tmp_path))).copies == {}
