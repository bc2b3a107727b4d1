"""The graph of one forward pass as plain data, which needs neither ggml nor the model file to be understood."""

from msgspec import Struct

VIEW_OPS = frozenset(("NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"))  # These compute nothing.
PRODUCT_OPS = frozenset(("MUL_MAT", "MUL_MAT_ID"))
COMPUTE_FLAG = 16  # Newer builds set it on every node but those of a branch that the pass does not take.


class Tensor(Struct, frozen=True, omit_defaults=True):
    """One `struct ggml_tensor`. It refers to other tensors by their index in `Graph.tensors`."""

    name: str
    op: str  # as ggml_op_desc gives it: "MUL_MAT", "SWIGLU", or "NONE" for a weight, a cache or an input
    type: str  # as ggml_type_name gives it: "f32", "q4_K"
    shape: tuple[int, int, int, int]  # ggml's `ne`, in which the length of a row comes first
    size: int  # in bytes, as ggml_nbytes gives it
    buffer: str = ""  # the name of its buffer: "CPU_Mapped", "CUDA0"
    is_host: bool = True  # whether that buffer is in the processor's memory
    is_weight: bool = False  # whether that buffer's usage is WEIGHTS
    flags: int = 0
    sources: tuple[int, ...] = ()  # ggml's `src`, without its null entries
    view_of: int | None = None  # ggml's `view_src`: the tensor whose memory this one shares

    @property
    def elements(self) -> int:
        """This is 0 for a tensor with no rows, such as the logits of a pass that gives none."""
        return self.shape[0] * self.shape[1] * self.shape[2] * self.shape[3]


class Graph(Struct, frozen=True):
    """All that a pass computes. Views may be left out of `nodes`, but `tensors` holds all that a node refers to."""

    tensors: list[Tensor]
    nodes: list[int]  # indices into `tensors`, in the order in which they run
