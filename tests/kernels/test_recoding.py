"""The grid formats with their points looked up while packing, and the choice of that."""

import pytest
import torch

from moe_plugin import Activation
from moe_plugin.backends import recoding
from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading import recoding as choice
from moe_plugin.serving.loading.loader import Loader
from support.models.gguf_files import write_gguf
from support.oracle import TOLERANCE, random_layer, same_bits
from support.selection.marks import exhaustive_except

GRIDS = [name for name, format in FORMATS.items() if format.recoded_codec]
SHARD = LayerShard(
    "layers.0.experts", 256, 512, (0, 1), 2, Activation("silu"), Quantization({}, torch.bfloat16), model_layers=1
)


def assert_changes_no_bit(case, **options):
    layer = random_layer(case, 2, 256, 512)
    stored = layer.experts(**options)
    recoded = layer.experts(**options, **{name: each.weight()._recoded() for name, each in layer.samples.items()})
    growth = FORMATS[case].recoded_unit_bytes / FORMATS[case].unit_bytes
    assert recoded.nbytes == pytest.approx(growth * stored.nbytes, rel=0.002) and growth < 1.55
    for batch in map(layer.batch, (1, 40)):
        assert same_bits(recoded(*batch), stored(*batch)) and layer.error(recoded, *batch) <= TOLERANCE["fast"]


@pytest.mark.parametrize("case", exhaustive_except(GRIDS, "iq1_s", "iq2_xxs", "iq3_s"))
def test_recoding_changes_no_bit(case):
    assert_changes_no_bit(case)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", GRIDS)
def test_recoding_changes_no_bit_on_any_tier_or_gpu(case, backend):
    if backend.name == "vulkan":
        pytest.skip("it has no shaders for these")
    assert_changes_no_bit(case, **backend)


@pytest.fixture
def path(tmp_path):
    layer = random_layer(("iq2_xxs", "iq2_xxs", "q4_k"), 2, 256, 512)
    tensors = {
        f"blk.0.ffn_{name}_exps.weight": (each.arguments["data"].numpy(), each.format.upper())
        for name, each in layer.samples.items()
    }
    write_gguf(tmp_path / "model.gguf", tensors, layers=1)
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("recode", "gain", "free", "is_recoded"),
    [
        ("on", 1, 0, True),
        ("off", 2, 1e9, False),
        ("auto", 2, 1e9, True),
        ("auto", 1.1, 1e9, False),
        ("auto", 2, 4e5, False),
    ],
)
def test_a_server_recodes_if_told_to_or_if_it_fits_and_pays(recode, gain, free, is_recoded, path, monkeypatch):
    monkeypatch.setattr(recoding, "TIMED_BYTES", 0)
    monkeypatch.setattr(recoding, "speed_up", lambda _: gain)
    monkeypatch.setattr(choice, "available_bytes", lambda: free)
    loader = Loader(Settings(placement="cpu", gguf=path, recode=recode))
    served = loader.declare(SHARD, {})
    loader.prepare()
    loader.report()
    blocks = 2 * 512 * (2 * (102 if is_recoded else 66) + 144)
    assert served.experts.nbytes == pytest.approx(blocks, rel=0.002)


def test_the_measurement_runs_both_codecs(monkeypatch):
    built, stock = [], recoding.build_layer
    monkeypatch.setattr(recoding, "TIMED_BYTES", 0)
    monkeypatch.setattr(recoding, "build_layer", lambda *given: built.append(stock(*given)) or built[-1])
    weights = (each.weight() for each in random_layer("iq2_xxs", 1).samples.values())
    assert recoding.speed_up(configure(LayerDefinition(*weights, Activation("silu")), Options())) > 0
    assert [each.config.codecs[0].struct for each in built] == ["Iq2Xxs", "RecodedIq2Xxs"]
    assert built[0].usage().cpu_routes == built[1].usage().cpu_routes > 0


@pytest.mark.parametrize("other", [{"store": "folder"}, {"device": "vulkan"}])
def test_what_cannot_be_recoded_is_refused(other):
    with pytest.raises(ValueError, match=f"--moe-recode on .* --moe-{next(iter(other))}"):
        Settings.resolve({"placement": "hybrid", "recode": "on", **other})
