"""Compares the NUMA nodes on which a process's pages lie with those on which its threads run. This needs Linux."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

NODES = Path("/sys/devices/system/node")
STAT_PROCESSOR = 36  # the place in a thread's `stat`, counted from the field after the program's name
PAGES_ON_NODE = re.compile(rb" N(\d+)=(\d+)")
PAGE_SIZE = re.compile(rb" kernelpagesize_kB=(\d+)")


def nodes_of_processors(nodes: Path = NODES) -> dict[int, int]:
    """Give each logical processor's node."""
    links = nodes.glob("node[0-9]*/cpu[0-9]*")
    return {int(link.name.removeprefix("cpu")): int(link.parent.name.removeprefix("node")) for link in links}


def kilobytes_by_node(numa_maps: bytes) -> Counter[int]:
    """Sum lines such as `7f3a00000000 default file=/m.gguf mapped=30 N0=10 N1=20 kernelpagesize_kB=4`."""
    kilobytes: Counter[int] = Counter()
    for line in numa_maps.splitlines():
        if page_size := PAGE_SIZE.search(line):
            for node, pages in PAGES_ON_NODE.findall(line):
                kilobytes[int(node)] += int(pages) * int(page_size[1])
    return kilobytes


def remote_page_share(process: Path, run_ns: Mapping[str, int], node_of: Mapping[int, int]) -> float | None:
    """Give the share of the pages that would have to move for each node to hold as much as it computes.

    `process` is a folder in /proc, and `run_ns` weighs its threads by their ids. Reading `numa_maps` holds the
    process's mmap lock, so this is only for a process at rest. Another user's gives None.
    """
    work: Counter[int] = Counter()
    for thread, ns in run_ns.items():
        with suppress(OSError, KeyError):
            fields = (process / "task" / thread / "stat").read_bytes().rpartition(b")")[2].split()
            work[node_of[int(fields[STAT_PROCESSOR])]] += ns
    try:
        pages = kilobytes_by_node((process / "numa_maps").read_bytes())
    except OSError:
        return None
    if not work.total() or not pages.total():
        return None
    return sum(max(0.0, size / pages.total() - work[node] / work.total()) for node, size in pages.items())
