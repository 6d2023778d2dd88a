"""What operators see."""

import gc
import json
import re
import weakref
from importlib import metadata

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from moe_plugin.host import page_placement
from moe_plugin.serving.telemetry import metrics
from moe_plugin.serving.telemetry import monitor as monitor_module
from moe_plugin.serving.telemetry.monitor import Monitor
from support.oracle import random_layer
from support.serving import scraping
from support.tools import ROOT, python, require, run


@pytest.fixture
def worker(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    monkeypatch.setattr(monitor_module, "PUBLISH_SECONDS", 0.02)
    monkeypatch.setattr(monitor_module, "LOG_SECONDS", 0.1)

    def start(name="0", **options):
        """Each step has 5 routes to 3 experts, and 3 inactive ones."""
        layer, monitor = random_layer("int4", 4, 64, 64), Monitor(**options)
        experts, (x, ids, weights) = layer.experts(), layer.batch(4)
        ids = ids.new_tensor([[0, 1], [0, 1], [2, 4], [-1, -1]])
        monitor.attach([experts._layer], name)
        return (
            experts,
            monitor,
            monitor.watching(lambda is_probe=False: experts(x, ids, weights), lambda *args: bool(args)),
        )

    return start


def scrape(folder):
    MultiProcessCollector(registry := CollectorRegistry(), folder)
    return scraping.parse(generate_latest(registry).decode())


def test_metrics_count_traffic_and_neither_warm_up_nor_probes(worker, tmp_path):
    experts, monitor, step = worker()
    step()
    monitor.ending_warm_up(step)()
    for arguments in ([], [True], [True], [], [True]):
        step(*arguments)
    values = scraping.once(lambda now: now["routes_total cpu"] >= 10, lambda: scrape(tmp_path))
    assert (monitor.usage().routes, values["routes_total cpu"], values["routes_total gpu"]) == (10, 10, 0)
    values = scraping.once(lambda now: now["inactive_routes_total"] == 6, lambda: scrape(tmp_path))
    assert (values["expert_bytes cpu"], values["expert_bytes gpu"]) == (experts.nbytes, 0)
    values = scraping.once(
        lambda now: now["cpu_read_bytes_total"] == 2 * experts.nbytes * 3 / 4, lambda: scrape(tmp_path)
    )
    assert values["cpu_seconds_total"] > 0
    assert scraping.once(lambda now: now["cpu_read_bytes_per_second"], lambda: scrape(tmp_path))


def test_metrics_say_what_runs_and_where_its_pages_are(worker, tmp_path, monkeypatch):
    monkeypatch.setattr(page_placement, "measure", lambda _: page_placement.PagePlacement(0.5, 0.25))
    experts, _, step = worker()
    step()
    values = scraping.once(lambda now: now.get("huge_page_ratio") and now["decode_threads"], lambda: scrape(tmp_path))
    assert (values["own_node_ratio"], values["huge_page_ratio"]) == (0.5, 0.25)
    assert values[f"info {experts.kernel} cpu {metadata.version('moe-plugin')}"] == 1
    threads = experts._layer.config.options.thread_count
    assert scraping.once(lambda now: now["decode_threads"] == threads, lambda: scrape(tmp_path))


def test_an_engine_that_never_says_that_it_is_warm_is_counted_after_some_steps(worker):
    _, monitor, step = worker(most_warm_up_steps=3)
    for _ in range(5):
        step()
    assert monitor.usage().routes == 10


def test_the_log_line_comes_only_while_busy(worker, log):
    *_, idle = worker("idle")
    *_, step = worker("busy", most_warm_up_steps=0)
    idle(), step()
    line = scraping.once(lambda text: "worker" in text, lambda: log.text)
    assert re.search(r"worker busy: 5 routes in \d s \(100% on the CPU\) and 3 inactive; CPU experts ran .* GB/s", line)
    assert "idle" not in line


def test_the_back_end_is_told_of_every_step(worker, monkeypatch):
    (experts, _, step), steps = worker(), []
    monkeypatch.setattr(experts._layer.backend, "before_step", lambda: steps.append(experts._layer.usage().routes))
    step(), step()
    assert steps == [0, 5]


def test_reporting_keeps_no_layer_alive(worker):
    layer = weakref.ref(worker()[0]._layer)
    assert scraping.once(bool, lambda: (gc.collect(), layer())[1] is None)


def test_importing_the_plugin_leaves_the_choice_of_prometheus_mode_to_the_engine():
    code = "import sys, moe_plugin.serving.worker; print('prometheus_client' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"


@pytest.mark.parametrize("path", ["examples/grafana_dashboard.json", "docs/operating.md"])
def test_every_metric_is_shown_and_no_other(path):
    text = (ROOT / path).read_text()
    assert set(re.findall(r"moe_plugin_(\w+)", text)) == set(metrics.HELP)
    assert not path.endswith(".json") or all(panel["targets"] for panel in json.loads(text)["panels"])


def test_each_alert_fires_on_its_own_fault_and_on_no_healthy_server():
    rules = ROOT / "examples/prometheus_alerts.yml"
    assert set(re.findall(r"moe_plugin_(\w+)", rules.read_text())) <= set(metrics.HELP)
    run(require("promtool"), "check", "rules", rules)
    run("promtool", "test", "rules", ROOT / "tests/serving/alert_cases.yml")
