"""Tells which nodes a row of clock readings belongs to.

ggml's CPU backend asks its abort callback after each node that it runs, and does not say which one that was. Versions
differ in the nodes that they pass over or fuse. So each known way is tried, and the count of readings decides.
"""

from collections import Counter
from collections.abc import Iterator

from llmtop.engine.ggml.graph import COMPUTE_FLAG, VIEW_OPS, Graph

OUTPUT_FLAG = 2  # ggml's GGML_TENSOR_FLAG_OUTPUT: the program reads this tensor after the pass


class NodeOrder:
    """The ways in which one graph's nodes may be run. Nodes are given by their place in `Graph.nodes`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [graph.tensors[node] for node in graph.nodes]
        self.uses = Counter(source for node in self.nodes for source in node.sources)

    def stamped(self, first: int, count: int, stamps: int) -> list[int] | None:
        """List the node that each reading follows, in a split of `count` nodes. Give None if no way fits."""
        return next((way for way in self.ways(range(first, first + count)) if len(way) == stamps), None)

    def ways(self, places: range) -> Iterator[list[int]]:
        """The oldest builds stop after views too. Newer ones skip views, then untaken branches, and fuse norms."""
        yield list(places)
        working = [place for place in places if self.nodes[place].op not in VIEW_OPS]
        taken = [place for place in working if self.nodes[place].flags & COMPUTE_FLAG]
        if taken:
            yield taken
            yield [place for place in taken if not (place + 1 in places and self.fuses_with_next(place))]
        yield working
        yield taken

    def fuses_with_next(self, place: int) -> bool:
        """A norm runs as one with the product by its gain, if nothing else reads its result."""
        norm = self.nodes[place]
        product = self.nodes[place + 1]
        index = self.graph.nodes[place]
        if norm.op != "RMS_NORM" or product.op != "MUL" or index not in product.sources:
            return False
        if self.uses[index] != 1 or norm.view_of is not None or norm.flags & OUTPUT_FLAG:
            return False
        operands = [self.graph.tensors[source] for source in product.sources]
        is_plain = all(operand.type == "f32" and operand.shape[0] == norm.shape[0] for operand in operands)
        return is_plain and product.shape == norm.shape
