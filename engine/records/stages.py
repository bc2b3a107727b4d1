"""A stage is one timed piece of a forward pass, described as data so that analysis never needs the model file."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Group = Literal["embedding", "norm", "attn", "mlp", "head", "sample", "other"]
GROUPS: tuple[Group, ...] = get_args(Group)
HOST = "cpu"  # the device of a stage that runs on the processor
DEVICE_GRAPH = "device_graph"  # the stage for all nodes on a device, in a pass that was not stepped through


class Amount(Struct, frozen=True, omit_defaults=True):
    """Bytes or FLOPs of one step, counted from shapes and types."""

    fixed: Count = 0
    per_token: Count = 0
    per_position: Count = 0
    per_output: Count = 0  # for each row that gives logits

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(
            fixed=self.fixed + other.fixed,
            per_token=self.per_token + other.per_token,
            per_position=self.per_position + other.per_position,
            per_output=self.per_output + other.per_output,
        )


class Cost(Struct, frozen=True, omit_defaults=True):
    """`bytes.per_position` counts each cached position once a step; `flops.per_position` once for each token."""

    bytes: Amount = Amount()
    flops: Amount = Amount()
    window: Count | None = None

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.flops + other.flops, self.window or other.window)


class TensorInfo(Struct, frozen=True):
    """A weight that a stage reads."""

    name: str
    shape: tuple[int, ...]
    type: str


class Stage(Struct, frozen=True):
    """A model's table has one stage for each `key`. A copy between devices is a stage too."""

    name: str
    group: Group
    layer: Annotated[int, Meta(ge=0, le=4096)] | None = None
    stack: str = "decoder"
    matmul: bool = False
    tensors: tuple[TensorInfo, ...] = ()
    cost: Cost = Cost()
    parts: tuple[str, ...] = ()  # of a fused stage
    kernel: str = ""  # what computes it
    device: str = HOST  # or as ggml names it, such as CUDA0

    @property
    def identity(self) -> tuple[str, int | None, str]:
        """The stack, layer and name, by which two engines' stages are matched."""
        return self.stack, self.layer, self.name

    @property
    def key(self) -> tuple[tuple[str, int | None, str], str]:
        """The same stage may run on one device in a small pass, and on another in a large one."""
        return self.identity, self.device

    @property
    def label(self) -> str:
        """The name under which all layers of this stage are summed."""
        return self.name if self.stack == "decoder" else f"{self.stack}.{self.name}"


SAMPLE = Stage("sample", "sample", kernel="numpy")
GROUP_BY_PREFIX: dict[Group, tuple[str, ...]] = {
    "embedding": ("token_embd", "position_embd", "per_layer_", "inp_gate", "proj", "conv", "mel"),
    "attn": ("attn_", "rope", "kv_store", "ssm_", "shortconv", "cross_"),
    "mlp": ("ffn_",),
    "head": ("output",),
}


def group_of(name: str) -> Group:
    """Give the group that a stage of this name is summed in."""
    if "norm" in name:
        return "norm"
    return next((group for group, prefixes in GROUP_BY_PREFIX.items() if name.startswith(prefixes)), "other")
