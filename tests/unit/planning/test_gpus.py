"""Plans for several GPUs, which need not be alike."""

import itertools
import random
import re
import shlex

import pytest

from moe_plugin.cli import plan as command
from moe_plugin.engines import ENGINES
from moe_plugin.model.architecture import Architecture
from moe_plugin.planning.pipeline import partition
from moe_plugin.serving.frontend import sizing
from support.models.published_configs import CONFIGS
from support.planning import GIB, invoke, plan


def parts(report, name):
    return [gpu["vram"]["parts"].get(name, 0) for gpu in report["gpus"]]


def test_a_partition_is_the_best_of_all():
    generator = random.Random(0)
    for _ in range(300):
        sizes = [generator.randrange(20) for _ in range(generator.randrange(3, 9))]
        rooms = [generator.randrange(1, 60) for _ in range(generator.randrange(1, 4))]

        def fullest(ends, sizes=sizes, rooms=rooms):
            runs = itertools.pairwise([0, *ends, len(sizes)])
            return max(sum(sizes[start:stop]) / room for (start, stop), room in zip(runs, rooms, strict=True))

        stages = partition(sizes, rooms)
        assert all(stages) and [index for stage in stages for index in stage] == list(range(len(sizes)))
        best = min(map(fullest, itertools.combinations(range(1, len(sizes)), len(rooms) - 1)))
        assert fullest([stage.start for stage in stages[1:]]) == pytest.approx(best)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_rank_fills_its_own_card(engine, folder):
    model, flags = folder("qwen3"), f"--engine {engine} --vram"
    report, small = plan(model, f"{flags} 24G,16G"), plan(model, f"{flags} 16G --tp 2")
    assert (report["tp"], report["pp"], report["placement"]) == (2, 1, "hybrid")
    large, least = parts(report, "experts")
    assert least == parts(small, "experts")[0] and large - least == pytest.approx(8 * GIB, rel=0.001)
    assert report["vram"] == small["vram"] and report["command"].endswith(small["command"])
    assert report["decode_estimate"] == small["decode_estimate"]  # since ranks wait for each other
    assert ("INBALANCE_CHECK=0" in report["command"]) == (engine == "sglang")
    assert "VRAM of GPU 1" in invoke(model, f"{flags} '24 GB, 16 GB'").stdout
    assert plan(model, f"{flags} 16G,16G") == small


def test_without_copies_ram_holds_what_each_card_lacks(folder):
    report = plan(folder("qwen3"), "--vram 24G,16G --ram 40G")
    assert report["fits"] and not report["adapt"]
    assert report["ram"]["parts"]["experts"] + sum(parts(report, "experts")) == report["expert_bytes"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "vram", "placement"), [("kimi-k2.5", "32G,14G", "hybrid"), ("qwen3", "60G,16G", "gpu")]
)
def test_a_pipeline_where_that_fits_better(name, vram, placement, engine, folder):
    model, flags = folder(name), f"--engine {engine} --vram {vram}"
    report, divided = plan(model, flags), plan(model, f"{flags} --tp 2")
    assert (report["fits"], report["pp"], report["placement"]) == (True, 2, placement)
    assert not (divided["fits"] and divided["placement"] == placement)
    first, second = (gpu["layers"] for gpu in report["gpus"])
    assert first > 2 * second and first + second == len(Architecture.parse(CONFIGS[name]).layers)
    words = shlex.split(report["command"])
    assert words[:4] == [
        "env",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        f"{engine.upper()}_PP_LAYER_PARTITION={first},{second}",
        engine,
    ]
    assert "--pipeline-parallel-size 2" in report["command"] and "--tensor" not in report["command"]
    assert f"as a pipeline of {first} and {second} layers" in invoke(model, flags).stdout
    # SGLang gives every stage as many bytes of cache as the fullest GPU has left.
    larger, smaller = parts(report, "KV cache")
    assert larger * (second if engine == "vllm" else first) == smaller * first


def test_stages_add_up_to_the_model_and_each_has_the_embeddings(folder):
    model = folder("qwen3")
    whole, report = plan(model, "--vram 80G"), plan(model, "--vram 40G,40G,20G,20G --tp 2 --pp 2")
    assert sum(parts(report, "experts")) == whole["expert_bytes"]
    assert [gpu["layers"] for gpu in report["gpus"]][::2] == [gpu["layers"] for gpu in report["gpus"]][1::2]
    outside = 2 * 2048 * (2 * 151936 + 1)
    dense = parts(plan(model, "--vram 60G,30G --pp 2"), "dense weights")
    assert sum(dense) == whole["vram"]["parts"]["dense weights"] + outside


def test_three_cards_make_a_pipeline_and_a_stage_may_lack_experts(folder):
    report = plan(folder("nemotron-nano"), "--vram 24G,16G,7G --engine sglang")
    assert report["fits"] and report["pp"] == 3 and parts(report, "experts")[2] == 0 < parts(report, "experts")[1]


@pytest.mark.exhaustive
def test_the_remedy_for_unequal_cards_works(folder):
    model = folder("kimi-k2.5")
    size = int(re.search(r"at least (\d+)", str(plan(model, "--vram 24G,8G")["remedies"]))[1])
    assert [plan(model, f"--vram 24G,{each}G")["fits"] for each in (size - 1, size)] == [False, True]


def test_without_a_size_each_card_is_measured(folder, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    monkeypatch.setattr(command, "_free_vram", [24 * GIB, 16 * GIB].__getitem__)
    assert plan(model := folder("qwen3"), "--tp 2") == plan(model, "--vram 24G,16G")


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--vram 24G,16", "--vram '16': expected a size with its unit"),
        ({}, "--vram 7,5G", "--vram '7': expected a size with its unit"),
        ({}, "--vram 24G,0", "lists a GPU with no memory"),
        ({}, "--vram 24G,16G --tp 4", "lists 2 GPUs, but --tp and --pp multiply to 4"),
        ({}, "--pp 2", "--pp is for an engine on GPUs"),
        ({}, "--vram 24G --pp 49", "the model has 48 layers"),
        ({"num_nextn_predict_layers": 1}, "--vram 24G --pp 2 --draft", "cannot be planned with a draft"),
        ({"num_kv_shared_layers": 2}, "--vram 8G,8G,8G", "--tp 3 does not divide .* share their KV cache"),
    ],
)
def test_bad_gpus_are_named(changes, flags, message, folder):
    result = invoke(folder("qwen3", **changes), flags)
    assert result.exit_code == 2 and re.search(message, result.stderr)


@pytest.mark.parametrize(("engine", "counts"), [("vllm", [2, 3, 3, 2]), ("sglang", [2, 2, 3, 3])])
def test_a_worker_divides_the_layers_as_its_engine_does(engine, counts, monkeypatch):
    model = Architecture.parse(CONFIGS["qwen3"] | {"num_hidden_layers": 10})
    assert list(map(len, ENGINES[engine].partition(model, 4))) == counts
    monkeypatch.setenv(f"{engine.upper()}_PP_LAYER_PARTITION", "7,3")
    assert ENGINES[engine].partition(model, 2) == [range(7), range(7, 10)]
    assert ENGINES[engine].partition(model, 1) == [range(10)]


@pytest.mark.parametrize("engine", ENGINES)
def test_hosts_with_unequal_cards_take_the_same_sizes(engine):
    def flags(gib, spans):
        server = sizing.Server(
            ENGINES[engine], CONFIGS["kimi-k2.5"], gib * GIB, 32768, 2, None, None, spans_hosts=spans
        )
        return sizing.planned_flags(server, {"placement": "hybrid"})

    assert flags(20, False) != flags(80, False) and flags(20, True) == flags(80, True) != {}
