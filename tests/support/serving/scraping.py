"""Reads metrics as Prometheus would."""

import time

from prometheus_client.parser import text_string_to_metric_families


def parse(text):
    """The plugin's, summed over workers. A key is the rest of the name, and then the other labels' values."""
    values = {}
    for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
        if sample.name.startswith("moe_plugin_"):
            labels = [value for name, value in sample.labels.items() if name != "worker"]
            key = " ".join([sample.name.removeprefix("moe_plugin_"), *labels])
            values[key] = values.get(key, 0) + sample.value
    return values


def once(condition, read, pause=0.1):
    """Workers publish from time to time. Returns the first reading that meets the condition."""
    for _ in range(int(60 / pause)):
        if condition(reading := read()):
            return reading
        time.sleep(pause)
    raise AssertionError(reading)


def scrape(server, until=bool):
    def read():
        with server.open("/metrics") as response:
            return parse(response.read().decode())

    return once(until, read)
