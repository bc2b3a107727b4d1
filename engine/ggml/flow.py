"""Follows the data through a graph, to find its weights, attention, caches and output rows.

These are found by their place in the graph, because some programs name nothing but their weights.
Tensors are given by their index in `Graph.tensors` throughout.
"""

import re
from typing import NamedTuple

from llmtop.engine.ggml.graph import COMPUTE_FLAG, VIEW_OPS, Graph
from llmtop.engine.records.stages import HOST

# The scheduler calls its copy of a tensor on another device "CUDA0#name#0". ggml may cut a long name's end off.
SCHEDULER_COPY = re.compile(r"[^#]+#([^#]*)(?:#\d*)?")
WEIGHT_NAME = re.compile(r"^blk\.\d+\.|\.(?:weight|bias|scale)$")
KV_CACHE_NAME = re.compile(r"cache_[kv]_l\d")
STATE_NAME = re.compile(r"cache_[rs]_l\d")
STORE_OPS = ("CPY", "SET_ROWS")
CONVERSION_OPS = ("CPY", "CONT")
SCORE_OPS = ("SCALE", "TANH", "ADD")  # These may stand between attention's first product and its softmax.


class CacheRead(NamedTuple):
    """The keys or the values that one node of attention reads."""

    type: str  # of the cache
    head_size: int
    kv_heads: int
    query_heads: int


class Flow:
    """What can be told about a graph's tensors from how they are connected."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = graph.tensors
        self.nodes = working_nodes(graph)
        self.originals = originals_of_copies(graph)
        self.attention: set[int] = set()  # the nodes from the queries and caches to the weighted values
        self.cache_reads: dict[int, list[CacheRead]] = {}  # by the node that reads
        self.kv_caches: set[int] = set()
        self.states: set[int] = set()  # the memory of recurrent layers
        self.output_ids: set[int] = set()  # the inputs that list the rows that give logits
        self.find_output_ids()
        self.find_attention()
        self.find_caches()

    def producer(self, index: int) -> int:
        """Look through views and the scheduler's copies, for the node or the leaf that gave a tensor its values."""
        while True:
            tensor = self.tensors[index]
            if index in self.originals:
                index = self.originals[index]
            elif tensor.op in VIEW_OPS and tensor.sources:
                index = tensor.sources[0]
            else:
                return index

    def storage(self, index: int) -> int:
        """Find the tensor that owns the memory. For a store into a cache, that is the cache."""
        index = self.originals.get(index, index)
        owner = self.tensors[index].view_of
        return index if owner is None else owner

    def stored_name(self, index: int) -> str:
        """Give the name of a tensor's storage, without what the scheduler and ggml's views add to it."""
        name = self.tensors[self.storage(index)].name
        if copy := SCHEDULER_COPY.fullmatch(name):
            name = copy[1]
        return name.partition(" (")[0]

    def device(self, index: int) -> str:
        """A node runs where its result lies."""
        tensor = self.tensors[self.storage(index)]
        if tensor.is_host:
            return HOST
        return tensor.buffer.partition("[")[0]  # A remote device's buffer has its address too: "RPC0[host:port]".

    def is_leaf(self, index: int) -> bool:
        """A leaf is a tensor that no node computes: a weight, a cache or an input."""
        return self.tensors[index].op == "NONE"

    def is_weight(self, index: int) -> bool:
        """Tell whether a tensor is a weight, a view of one, or a copy of one."""
        stored = self.tensors[self.storage(index)]
        if stored.is_weight:
            return True
        # A weight that is sent to a device for one batch lies in a scratch buffer there. Only its name tells.
        return "#" in stored.name and WEIGHT_NAME.search(self.stored_name(index)) is not None

    def weight_of(self, node: int) -> int | None:
        """Find the first of a node's sources that is a weight."""
        return next(filter(self.is_weight, self.tensors[node].sources), None)

    def touches(self, node: int, memories: set[int]) -> bool:
        """Tell whether a node reads or writes one of these caches or states."""
        return any(self.storage(each) in memories for each in (node, *self.tensors[node].sources))

    def selects_rows(self, node: int) -> bool:
        """Tell whether a node picks the rows that give logits."""
        tensor = self.tensors[node]
        return tensor.op == "GET_ROWS" and self.producer(tensor.sources[1]) in self.output_ids

    def find_output_ids(self) -> None:
        """The rows that give logits are picked by GET_ROWS(hidden states, ids that are an input)."""
        for node in self.nodes:
            tensor = self.tensors[node]
            picks_single_values = tensor.shape[0] == 1  # as a router does with its probabilities
            if tensor.op != "GET_ROWS" or picks_single_values:
                continue
            table, ids = tensor.sources
            if not self.is_leaf(self.storage(table)) and self.is_leaf(self.producer(ids)):
                self.output_ids.add(self.producer(ids))

    def find_attention(self) -> None:
        """Attention is FLASH_ATTN_EXT(q, k, v, mask), or else MUL_MAT(v, SOFT_MAX(MUL_MAT(k, q)))."""
        for node in self.nodes:
            tensor = self.tensors[node]
            if tensor.op == "FLASH_ATTN_EXT":
                queries, keys, values, *masks = tensor.sources
                query_heads = self.tensors[queries].shape[2]  # of [head size, tokens, heads, streams]
                self.add_cache_read(node, keys, query_heads)
                self.add_cache_read(node, values, query_heads)
                for mask in masks:
                    self.add_conversions(mask)
            elif tensor.op == "MUL_MAT" and (scoring := self.scoring_nodes(tensor.sources[1])):
                self.attention.update(scoring)
                first_product = scoring[-1]
                query_heads = tensor.shape[2]
                self.add_cache_read(first_product, self.tensors[first_product].sources[0], query_heads)
                self.add_cache_read(node, tensor.sources[0], query_heads, transposed=True)

    def scoring_nodes(self, probabilities: int) -> list[int]:
        """List the nodes from a softmax back to the product of keys and queries. Any other tensor has none."""
        node = self.producer(probabilities)
        if self.tensors[node].op != "SOFT_MAX":
            return []
        nodes = [node]
        while True:
            node = self.producer(self.tensors[node].sources[0])
            nodes.append(node)
            if self.tensors[node].op not in SCORE_OPS:
                break
        is_product_of_keys = self.tensors[node].op == "MUL_MAT" and self.weight_of(node) is None
        return nodes if is_product_of_keys else []

    def add_conversions(self, operand: int) -> int:
        """Count the casts of an operand as attention, and return the tensor that they start from."""
        origin = self.producer(operand)
        while self.tensors[origin].op in CONVERSION_OPS:
            source = self.producer(self.tensors[origin].sources[0])
            if not self.is_leaf(source):
                break
            self.attention.add(origin)
            origin = source
        return origin

    def add_cache_read(self, node: int, operand: int, query_heads: int, *, transposed: bool = False) -> None:
        """The operand is [head size, positions, heads, streams]. Transposed, its first two axes change places."""
        self.attention.add(node)
        cache = self.add_conversions(operand)
        if not self.is_leaf(cache):  # An encoder attends to keys and values that it has just computed.
            return
        self.kv_caches.add(cache)
        shape = self.tensors[operand].shape
        head_size = shape[1] if transposed else shape[0]
        read = CacheRead(self.tensors[cache].type, head_size=head_size, kv_heads=shape[2], query_heads=query_heads)
        self.cache_reads.setdefault(node, []).append(read)

    def find_caches(self) -> None:
        """llama.cpp names its caches. Elsewhere, a leaf that is stored to and is no KV cache is recurrent state."""
        for index, tensor in enumerate(self.tensors):
            if tensor.op == "NONE" and KV_CACHE_NAME.match(self.stored_name(index)):
                self.kv_caches.add(index)
            elif tensor.op == "NONE" and STATE_NAME.match(self.stored_name(index)):
                self.states.add(index)
        for node in self.nodes:
            target = self.storage(node)
            is_unnamed_leaf = self.tensors[target].name.startswith("leaf_")
            if self.tensors[node].op in STORE_OPS and is_unnamed_leaf and target not in self.kv_caches:
                self.states.add(target)


def working_nodes(graph: Graph) -> list[int]:
    """List the nodes that are neither views nor in a branch that the pass does not take."""
    nodes = [node for node in graph.nodes if graph.tensors[node].op not in VIEW_OPS]
    flagged = [node for node in nodes if graph.tensors[node].flags & COMPUTE_FLAG]
    return flagged or nodes  # Older builds have no such flag.


def originals_of_copies(graph: Graph) -> dict[int, int]:
    """Match the scheduler's copies to the nodes that they are copies of.

    A copy does not point to its original. Names repeat, so the original is the latest node of that name and shape.
    """
    latest: dict[tuple[str, tuple[int, ...]], int] = {}
    originals: dict[int, int] = {}
    seen: set[int] = set()
    for node in graph.nodes:
        tensor = graph.tensors[node]
        for source in tensor.sources:
            operand = graph.tensors[source]
            if source in seen or operand.op != "NONE":
                continue
            seen.add(source)
            copy = SCHEDULER_COPY.fullmatch(operand.name)
            if copy and (copy[1], operand.shape) in latest:
                originals[source] = latest[copy[1], operand.shape]
        latest[tensor.name, tensor.shape] = node
    return originals
