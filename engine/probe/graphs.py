"""What llmtop works out once for each graph that a probe has described."""

from collections.abc import Hashable
from functools import cached_property

from llmtop.engine.ggml.flow import Flow
from llmtop.engine.ggml.stamps import NodeOrder
from llmtop.engine.ggml.summary import describe_model, describe_pass, find_weights
from llmtop.engine.probe.memory import holdings_of
from llmtop.engine.probe.records import GraphDescribed
from llmtop.engine.records.descriptions import ModelInfo


class KnownGraph:
    """One structure of a pass. A model has a few: with and without logits, and with its nodes on other devices."""

    def __init__(self, described: GraphDescribed) -> None:
        self.id = described.id
        self.path = described.path
        self.graph = described.graph
        self.buffers = described.buffers
        self.holdings = holdings_of(described)
        self.flow = Flow(self.graph)
        weights = find_weights(self.flow)
        was_too_large = not self.graph.nodes  # for the probe to describe
        # A graph without weights does other work than a forward pass, such as shifting the KV cache.
        self.is_forward_pass = bool(weights) or was_too_large
        self.is_language_model = any(name.startswith("blk.") for name in weights) or was_too_large
        # ggml numbers the tensors that a program leaves without a name, as whisper.cpp does all its weights.
        self.is_nameless = bool(weights) and all(name.startswith("leaf_") for name in weights)
        self.has_head = any(name.startswith("output_norm") for name in weights)
        # The first layer's weights tell models apart. Others may be left out of a pass.
        first_layer = {(name, weight.shape, weight.type) for name, weight in weights.items() if "blk.0." in name}
        self.fingerprint = self.path, frozenset(first_layer)

    @cached_property
    def order(self) -> NodeOrder:
        return NodeOrder(self.graph)

    @cached_property
    def tokens(self) -> int:
        """The tokens of the pass that was described."""
        return describe_pass(self.graph).tokens or 1

    def describe_model(self, name: str, path: str) -> ModelInfo:
        """Describe the model by this graph alone."""
        return describe_model(self.graph, name, path)

    @property
    def setup(self) -> Hashable:
        """What tells two loads of one file apart: their attention, their cache, and where their weights lie."""
        weights = {(each.device, each.size) for each in self.holdings.values() if each.purpose == "weights"}
        return self.uses_flash_attention, self.cache_type, frozenset(weights)

    @property
    def uses_flash_attention(self) -> bool:
        return any(self.graph.tensors[node].op == "FLASH_ATTN_EXT" for node in self.flow.nodes)

    @property
    def cache_type(self) -> str | None:
        """The type of the cached keys."""
        return next((read.type for reads in self.flow.cache_reads.values() for read in reads), None)
