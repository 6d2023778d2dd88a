"""What a worker asks of the hub, by what it has in a GGUF file or a store."""

import dataclasses
import os
import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import load_file, save

from moe_plugin.checkpoint.location import Location
from moe_plugin.serving.loading.downloads import instead_of, sparing_experts
from moe_plugin.storage.store import upkeep
from support.models.mock_hub import mock_hub
from support.oracle import same_bits
from support.serving.stores import Model

NAME = "made-up/model"
DENSE, EXPERTS, DRAFTS = "model.norm.weight", *(f"model.layers.{index}.mlp.experts.0.w1.weight" for index in (2, 3))
FILES = {
    "config.json": b'{"num_hidden_layers": 3}',
    "model.safetensors": save({name: torch.ones(4) for name in (DENSE, EXPERTS, DRAFTS)}),
}


class Served(Model):
    def __init__(self, folder, hub):
        super().__init__(folder)
        self.hub, self.location = hub, Location(NAME)
        hub.publish(NAME, FILES)

    def download(self, loader, name=NAME, patterns=("*.safetensors", "*.bin")):
        def stock(name, folder, patterns, revision):
            return snapshot_download(name, cache_dir=folder, revision=revision)

        location = self.location
        download = sparing_experts(stock, loader, NAME.__eq__)
        folder = download(name, location.download_folder, list(patterns), location.revision)
        self.read = {
            name for file in os.scandir(folder) if "safetensors" in file.name[-11:] for name in load_file(file)
        }

    def start(self, module=None, **options):
        """In an engine's order. Sets `read` to the tensors that the engine is given."""
        hf_hub_download(NAME, "config.json", revision=self.location.revision)
        self.loader = self.declare()
        self.loader.note_model(module or torch.nn.Module())
        self.download(self.loader, **options)
        return self.load(self.loader)[0](*self.batch)

    def empty_the_cache(self):
        shutil.rmtree(self.location.cache)
        shutil.rmtree(self.hub.cache, ignore_errors=True)


@pytest.fixture
def model(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield Served(tmp_path, hub)


def states(model):
    return [upkeep.describe(folder).state for folder in upkeep.entries(model.store)]


@pytest.mark.parametrize("has_download_folder", [False, True])
def test_a_store_outlasts_the_files_that_it_was_packed_from(model, has_download_folder, tmp_path):
    model.location = Location(NAME, download_folder=str(tmp_path / "downloads") if has_download_folder else None)
    expected = model.start()
    assert EXPERTS in model.read
    model.empty_the_cache()
    assert states(model) == ["current"]
    assert same_bits(model.start(), expected) and model.found == 3 and model.read == {DENSE}
    model.files[2].unlink()
    assert same_bits(model.start(), expected) and model.found == 2 and model.read == {DENSE, EXPERTS}


def test_offline_a_snapshots_path_is_the_same_model(model, monkeypatch):
    model.start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    path = str(model.location.folder())
    assert instead_of(model.loader, Location(path), "auto", pytest.fail) == path  # since it is whole
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    model.empty_the_cache()
    model.start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model.location = Location.of(path)
    (loader := model.declare()).note_model(torch.nn.Module())
    view = instead_of(loader, Location(path), "auto", pytest.fail)
    assert load_file(f"{view}/model-dense.safetensors").keys() == {DENSE} and all(
        each.is_in_store for each in loader.layers
    )


def test_a_draft_that_follows_in_the_same_worker_gets_its_experts(model):
    model.start()
    model.empty_the_cache()
    model.start()
    draft = dataclasses.replace(model.checkpoint.shard, name="model.layers.3.mlp.experts", is_draft=True)
    model.loader.declare(draft, model.checkpoint.declare())
    model.download(model.loader)
    assert model.read == {DENSE, DRAFTS}


@pytest.mark.parametrize("case", ["another model", "another format", "the engine runs some experts"])
def test_what_is_not_known_to_be_spare_is_downloaded(model, case):
    model.start()
    model.empty_the_cache()
    model.hub.publish("made-up/draft", FILES)
    module = torch.nn.Module()
    module.named_parameters = lambda: [(EXPERTS, None)]
    options = {"another model": {"name": "made-up/draft"}, "another format": {"patterns": ["*.pt"]}}
    model.start(**options.get(case, {"module": module}))
    assert model.found == 3 and EXPERTS in model.read
