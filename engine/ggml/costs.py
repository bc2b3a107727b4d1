"""Counts the bytes and FLOPs of each node from shapes and types.

A cost says how the work grows with tokens, cached positions and output rows. So it holds for every pass of a model,
whichever pass it was counted from.
"""

import math
from collections.abc import Mapping

from llmtop.engine.ggml.flow import Flow
from llmtop.engine.ggml.graph import PRODUCT_OPS, Tensor
from llmtop.engine.ggml.naming import Named
from llmtop.engine.records.stages import Amount, Cost

FLOPS_PER_WEIGHT = 2  # a multiplication and an addition
STREAMED_BYTES = 8  # An element-wise node reads one float32 and writes one, for each element of its result.
STATE_CARRYING_OPS = ("CONCAT", "GATED_DELTA_NET", "SSM_SCAN")  # Their result holds a state besides the tokens' rows.
CLEARING_OPS = ("FILL", "SCALE")  # Older builds clear a state by scaling it with 0.


class CostCounter:
    """Counts the nodes of one pass of `tokens` tokens."""

    def __init__(self, flow: Flow, names: Mapping[int, Named], tokens: int) -> None:
        self.flow = flow
        self.names = names
        self.tokens = tokens
        self.element_bytes = element_bytes_by_type(flow.tensors)
        self.output_rows = find_output_rows(flow, names)
        self.sequences = count_recurrent_sequences(flow)

    def cost(self, node: int) -> Cost:
        """Count one node."""
        named = self.names[node]
        op = self.flow.tensors[node].op
        if named.name == "attn_core":
            return self.attention_cost(node)
        if named.name == "kv_store":
            return self.store_cost(node)
        if op in CLEARING_OPS and self.flow.storage(node) in self.flow.states:
            return Cost()  # A state is cleared only when its sequence starts, and not in every pass.
        if named.weight is not None and op in PRODUCT_OPS:
            return self.product_cost(node, self.flow.tensors[named.weight])
        if named.weight is not None and op == "GET_ROWS":
            return self.lookup_cost(node, self.flow.tensors[named.weight])
        return self.streaming_cost(node)

    def attention_cost(self, node: int) -> Cost:
        """Only the keys and values count. The length of a cache's view does not, since it is padded."""
        size = 0
        flops = 0
        for read in self.flow.cache_reads.get(node, ()):
            size += self.bytes_of(read.head_size * read.kv_heads, read.type)
            flops += FLOPS_PER_WEIGHT * read.head_size * read.query_heads
        return Cost(bytes=Amount(per_position=size), flops=Amount(per_position=flops))

    def store_cost(self, node: int) -> Cost:
        """A store writes each token's keys or values, in the type of the cache."""
        store = self.flow.tensors[node]
        elements = self.flow.tensors[store.sources[0]].elements // self.tokens
        return Cost(bytes=Amount(per_token=self.bytes_of(elements, store.type)))

    def product_cost(self, node: int, weight: Tensor) -> Cost:
        """A product reads its matrix once in a pass. Of a stack of experts, those that one token uses count."""
        product = self.flow.tensors[node]
        elements = weight.elements
        if product.op == "MUL_MAT_ID":
            experts = weight.shape[2]  # of [columns, rows, experts]
            used = product.shape[1]  # of [rows, experts used, tokens]
            elements = elements // experts * used
        size = self.bytes_of(elements, weight.type)
        return Cost(bytes=Amount(fixed=size), flops=self.for_each_row(node, FLOPS_PER_WEIGHT * elements))

    def lookup_cost(self, node: int, table: Tensor) -> Cost:
        """A look-up reads and dequantizes one row of its table for each token."""
        width = table.shape[0]
        size = self.bytes_of(width, table.type)
        return Cost(bytes=self.for_each_row(node, size), flops=self.for_each_row(node, width))

    def streaming_cost(self, node: int) -> Cost:
        """Any other node counts as one operation for each element of its result."""
        tensor = self.flow.tensors[node]
        state = self.state_elements(node)
        rows = self.output_rows.get(node, self.tokens)
        if rows > 0:
            row_elements = (tensor.elements - state) // rows
        else:  # No row gives logits, so the axis of length 0 is that of the rows.
            row_elements = math.prod(length for length in tensor.shape if length > 0)
        one_state = state // self.sequences
        size = Amount(fixed=STREAMED_BYTES * one_state) + self.for_each_row(node, STREAMED_BYTES * row_elements)
        flops = Amount(fixed=one_state) + self.for_each_row(node, row_elements)
        return Cost(bytes=size, flops=flops)

    def state_elements(self, node: int) -> int:
        """Count the elements of a node's result that are recurrent state, which does not grow with the tokens."""
        flow = self.flow
        tensor = flow.tensors[node]
        if not flow.states:
            return 0
        if tensor.op in STATE_CARRYING_OPS:
            return tensor.elements - self.token_elements(tensor)
        return tensor.elements if flow.touches(node, flow.states) else 0

    def token_elements(self, tensor: Tensor) -> int:
        """Count the elements that the tokens give to a result that also holds a state."""
        sources = [self.flow.tensors[source] for source in tensor.sources]
        if tensor.op == "GATED_DELTA_NET":  # (q, k, v, ...) gives a row like v for each token
            return sources[2].elements
        if tensor.op == "SSM_SCAN":  # (state, x, ...) gives a row like x for each token
            return sources[1].elements
        starts_with_state = self.flow.touches(self.flow.producer(tensor.sources[0]), self.flow.states)
        return sources[1].elements if starts_with_state else tensor.elements

    def for_each_row(self, node: int, amount: int) -> Amount:
        """Make an amount grow with the rows that a node runs on: all tokens, or those that give logits."""
        return Amount(per_output=amount) if node in self.output_rows else Amount(per_token=amount)

    def bytes_of(self, elements: int, type_name: str) -> int:
        """Count the bytes of so many elements of a type."""
        return round(elements * self.element_bytes[type_name])


def element_bytes_by_type(tensors: list[Tensor]) -> dict[str, float]:
    """Learn the size of each type from the graph, so that a type newer than llmtop is counted too.

    The byte size of a view includes the gaps between its rows. So the densest tensor of a type tells its size.
    """
    sizes: dict[str, float] = {}
    for tensor in tensors:
        if elements := tensor.elements:
            sizes[tensor.type] = min(tensor.size / elements, sizes.get(tensor.type, math.inf))
    return sizes


def find_output_rows(flow: Flow, names: Mapping[int, Named]) -> dict[int, int]:
    """Find the nodes that run only on the rows that give logits, each with the number of those rows.

    Such rows are picked in or after the last layer. All that is computed from them has as many rows.
    """
    output_rows: dict[int, int] = {}
    for node, named in names.items():
        tensor = flow.tensors[node]
        is_head = named.name == "output" and tensor.op == "MUL_MAT"
        if is_head or flow.selects_rows(node):
            output_rows[node] = math.prod(tensor.shape[1:])
        elif output_rows:
            for producer in map(flow.producer, tensor.sources):
                if producer in output_rows:
                    output_rows[node] = output_rows[producer]
    return output_rows


def count_recurrent_sequences(flow: Flow) -> int:
    """Count the sequences whose state the pass carries on. A convolution's result is [channels, tokens, sequences]."""
    convolutions = (flow.tensors[node] for node in flow.nodes if flow.tensors[node].op == "SSM_CONV")
    return next((convolution.shape[2] for convolution in convolutions), 1)
