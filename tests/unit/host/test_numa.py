"""What is detected on made-up NUMA machines."""

import pytest

from moe_plugin.host import cores

NODES = "sys/devices/system/node"


@pytest.fixture
def detect(tmp_path):
    def run(cpus_by_node, allowed=range(8), **files):
        texts = {f"{NODES}/online": ",".join(map(str, cpus_by_node))} if cpus_by_node else {}
        for node, cpus in cpus_by_node.items():
            texts[f"{NODES}/node{node}/cpulist"] = cpus
            texts[f"{NODES}/node{node}/distance"] = " ".join(str(10 + (node ^ other)) for other in cpus_by_node)
        for name, text in files.items():
            texts[f"{NODES}/{name}" if name == "has_memory" else f"proc/self/{name}"] = text
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cores.detect(allowed, tmp_path)

    return run


FOUR = {0: "0-1", 1: "2-3", 2: "4-5", 3: "6-7"}


@pytest.mark.parametrize(
    ("cpus_by_node", "changes", "nodes"),
    [
        ({}, {}, ""),
        ({0: "0-7"}, {}, ""),
        ({0: "0-3", 1: "4-6"}, {}, ""),  # a CPU on no node: nothing can be trusted
        (FOUR, {}, "00112233"),
        ({0: "0-2", 1: "", 2: "3-7"}, {}, "00022222"),  # memory with no CPUs
        (FOUR, {"has_memory": "1-2"}, "11112222"),
        (FOUR, {"status": "Mems_allowed:\t9\nMems_allowed_list:\t0,3"}, "00003333"),
        (FOUR, {"numa_maps": "5600 bind:2 file=/usr/bin/python\n5700 bind:0"}, "22222222"),
        (FOUR, {"numa_maps": "5600 interleave:0-1 file=/usr/bin/python"}, "00112233"),
        (FOUR, {"allowed": [2, 3, 7]}, "113"),
    ],
)
def test_each_core_gets_the_nearest_memory_that_it_may_use(detect, cpus_by_node, changes, nodes):
    assert "".join(map(str, detect(cpus_by_node, **changes).nodes)) == nodes


def test_ranks_get_whole_nodes_even_where_cpu_numbers_alternate(detect):
    host = detect({4 * node: f"{node},{node + 4}" for node in range(4)})
    assert [[cpus[0] for cpus in host.share(rank, 2).cores] for rank in range(2)] == [[0, 4, 1, 5], [2, 6, 3, 7]]
    assert [host.share(rank, 4).nodes for rank in range(4)] == [(0, 0), (4, 4), (8, 8), (12, 12)]
