"""Where pages are, and the page cache: on made-up NUMA machines, and on this one."""

import ctypes
import mmap
import os
from pathlib import Path

import pytest

from moe_plugin.host import page_cache
from moe_plugin.host.page_placement import PagePlacement, Region, measure
from moe_plugin.storage.pages import Pages

MIB = 2**20


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def with_mappings(root, *mappings):
    """Each is its first and its last MiB, the MiB in huge pages, and those on each node."""
    smaps = numa_maps = ""
    for start, end, huge, by_node in mappings:
        smaps += f"{start * MIB:x}-{end * MIB:x} rw-p 00000000 00:00 0\nSize: {(end - start) << 10} kB\n"
        smaps += f"Rss:    {sum(by_node) << 10} kB\nAnonHugePages:   {huge << 10} kB\nVmFlags: rd wr hg\n"
        pages = " ".join(f"N{node}={size << 8}" for node, size in enumerate(by_node) if size)
        numa_maps += f"{start * MIB:x} prefer:1 anon={sum(by_node) << 8} {pages} kernelpagesize_kB=4\n"
    return machine(root, {"proc/self/smaps": smaps, "proc/self/numa_maps": numa_maps})


@pytest.mark.parametrize(
    ("mappings", "on_own_node", "in_huge_pages"),
    [
        ([(101, 201, 98, [100, 0]), (201, 301, 98, [0, 100])], 1, 1),  # no huge page fits their ends
        ([(101, 201, 98, [100, 0]), (201, 301, 0, [40, 60]), (400, 900, 0, [500, 0])], 0.8, 0.5),
        ([(101, 201, 0, [0, 100]), (201, 301, 0, [100, 0])], 0, 0),
        ([(101, 201, 30, [30, 0]), (201, 301, 10, [10, 0])], 0.75, 1),  # a store has filled only some
        ([(101, 301, 198, [140, 60])], 0.8, 1),  # without mbind, the kernel joins them
        ([(101, 301, 0, [0, 0])], None, None),
    ],
)
def test_the_shares_on_a_machine_with_two_nodes(mappings, on_own_node, in_huge_pages, tmp_path):
    regions = [Region(101 * MIB, 100 * MIB, 0), Region(201 * MIB, 100 * MIB, 1)]
    found = measure(regions, with_mappings(tmp_path, *mappings))
    assert (found.on_own_node, found.in_huge_pages) == pytest.approx((on_own_node, in_huge_pages))


def test_nothing_is_known_where_the_kernel_hides_its_lists(tmp_path):
    assert measure([Region(MIB, MIB, 0)], tmp_path) == PagePlacement(None, None)


def test_this_kernels_own_lists_are_understood():
    pages = Pages(16 * MIB)
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.address), ctypes.c_size_t(pages.size), mmap.MADV_NOHUGEPAGE)
    pages.commit()
    assert measure([Region(pages.address, pages.size, None)]) == PagePlacement(None, 0)
    nodes = [int(path.name[4:]) for path in Path("/sys/devices/system/node").glob("node[0-9]*")]
    shares = [measure([Region(pages.address, pages.size, node)]).on_own_node for node in nodes]
    assert not nodes or sum(shares) == pytest.approx(1)


@pytest.mark.parametrize(("free", "cached", "is_crowded"), [(300, 600, False), (110, 600, True), (110, 10, False)])
def test_a_node_is_crowded_if_it_lacks_room_and_has_cached_files(free, cached, is_crowded, tmp_path):
    sizes = {"MemTotal": 1000, "MemFree": free, "Active(file)": 0, "Inactive(file)": cached}
    text = "".join(f"Node 1 {name}:    {size << 10} kB\n" for name, size in sizes.items())
    root = machine(tmp_path, {"sys/devices/system/node/node1/meminfo": text})
    assert page_cache.crowds_a_node({0: 100 * MIB, 1: 100 * MIB}, root) == is_crowded


def cached_share(mapping):
    flags = (ctypes.c_uint8 * (len(mapping) // mmap.PAGESIZE))()
    assert (
        ctypes.CDLL(None).mincore((ctypes.c_char * 1).from_buffer(mapping), ctypes.c_size_t(len(mapping)), flags) == 0
    )
    return sum(flag & 1 for flag in flags) / len(flags)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_file_leaves_the_cache_and_a_private_change_to_it_stays(is_mapped, tmp_path):
    data = os.urandom(32 * MIB)
    (tmp_path / "link").symlink_to("a blob")
    with (tmp_path / "a blob").open("w+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if cached_share(mapping) > 0.5:
        pytest.skip("this file system keeps its files in RAM")
    assert (mapping[:] if is_mapped else (tmp_path / "link").read_bytes()) == data
    mapping[:4] = b"mine"
    assert cached_share(mapping) > 0.5
    page_cache.evict([tmp_path / "link", tmp_path / "missing"])
    assert cached_share(mapping) < 0.5 and mapping[:] == b"mine" + data[4:]
