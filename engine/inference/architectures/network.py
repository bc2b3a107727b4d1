"""Ties a model file to a tape: operations by GGUF's tensor names, with every shape checked before a kernel sees it."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np

from llmtop.engine.common.errors import InputError
from llmtop.engine.kernels import elementwise
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.kernels.matmul import dequantize, embed, matmul
from llmtop.engine.kernels.norm import layer_norm, rms_norm
from llmtop.engine.kernels.tape import Tape
from llmtop.engine.model.file import MAX_LAYERS, ModelFile
from llmtop.engine.model.header import Tensor


class Network:
    """The operations from which a family's `forward` is written.

    They compute nothing yet: each adds to the tape, and returns the array [token][element] that will hold its result.
    Inside `for layer in net.layers()`, names such as `attn_q` mean that layer's tensors.
    """

    def __init__(self, file: ModelFile, tape: Tape, *, all_logits: bool = False) -> None:
        self.file = file
        self.tape = tape
        self.all_logits = all_logits
        self.width = file.size(".embedding_length")
        self.used: set[str] = set()  # the tensors that the pass has read or ignored on purpose

    @property
    def epsilon(self) -> float:
        return self.file.get(".attention.layer_norm_rms_epsilon", float)

    def layers(self, count_key: str = "") -> Iterator[int]:
        """Go through the layers, making each the current one in turn."""
        count = self.file.size(count_key, most=MAX_LAYERS) if count_key else self.file.layers
        for layer in range(count):
            self.tape.layer = layer
            yield layer
        self.tape.layer = None

    def this_layer(self, key: str, default: int | None = None) -> int:
        """Read the current layer's value of a key that holds one number, or one for each layer."""
        return self.file.per_layer(key, default)[self.tape.layer or 0]

    def full_name(self, name: str) -> str:
        prefix = "enc." if self.tape.stack == "encoder" else ""
        return prefix + (name if self.tape.layer is None else f"blk.{self.tape.layer}.{name}")

    def has(self, name: str) -> bool:
        return self.full_name(name) in self.file.tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """Find a tensor and check its shape, in which None stands for a length that the file may choose."""
        tensor = self.file.tensor(self.full_name(name))
        self.used.add(tensor.name)
        fits = len(shape) == len(tensor.shape) and all(
            needed in (None, length) for needed, length in zip(shape, tensor.shape, strict=True)
        )
        expected = " × ".join("any" if length is None else str(length) for length in shape)
        self.require(fits, f"{tensor.name} has the shape {tensor.shape} where {expected} is needed")
        return tensor

    def require(self, holds: bool, problem: str) -> None:
        """Refuse the file as inconsistent unless a condition holds."""
        if not holds:
            raise InputError(f"{self.file.path} is inconsistent: {problem}. Download or convert the model again.")

    def floats(self, name: str, *shape: int | None) -> tuple[Floats, Tensor]:
        """Give a small tensor's values as float32, and the tensor itself."""
        tensor = self.tensor(name, *shape)
        return dequantize(tensor).reshape(tensor.shape), tensor

    def ones(self, count: int) -> Floats:
        return np.ones(count, np.float32)

    def ignore(self, *names: str) -> None:
        """Accept tensors that a file may hold and the family has no use for."""
        self.used.update(map(self.full_name, names))

    def embed(self, scale: float = 1.0) -> Floats:
        return embed(self.tape, "token_embd", self.tensor("token_embd.weight", None, self.width), scale)

    def linear(self, name: str, x: Floats, rows: int | None = None, parts: tuple[str, ...] = ()) -> Floats:
        """Multiply by `NAME.weight`, which has `rows` outputs, and add `NAME.bias` if the file has one."""
        is_vector = rows == 1 and len(self.file.tensor(self.full_name(f"{name}.weight")).shape) == 1
        shape = (x.shape[1],) if is_vector else (rows, x.shape[1])
        weight = self.tensor(f"{name}.weight", *shape)
        return self.biased(name, matmul(self.tape, name, weight, x, parts))

    def linears(self, x: Floats, rows: dict[str, int], fused: str) -> list[Floats]:
        """Multiply one input by several matrices, or by the `fused` one that stacks them if the file has that."""
        if not self.has(f"{fused}.weight"):
            return [self.linear(name, x, count) for name, count in rows.items()]
        out = self.linear(fused, x, sum(rows.values()), tuple(rows))
        return [out[:, start:stop] for start, stop in pairwise([0, *accumulate(rows.values())])]

    def biased(self, name: str, out: Floats) -> Floats:
        if not self.has(f"{name}.bias"):
            return out
        bias, tensor = self.floats(f"{name}.bias", out.shape[1])
        return elementwise.add_bias(self.tape, name, out, bias, tensor)

    def norm(self, name: str, x: Floats, size: int | None = None) -> Floats:
        """Apply RMS norm to whole rows, or to each head of `size` elements."""
        gain, tensor = self.floats(f"{name}.weight", size or x.shape[1])
        return rms_norm(self.tape, name, x, gain, self.epsilon, [tensor])

    def layer_norm(self, name: str, x: Floats) -> Floats:
        gain, gain_tensor = self.floats(f"{name}.weight", x.shape[1])
        bias, bias_tensor = self.floats(f"{name}.bias", x.shape[1])
        epsilon = self.file.get(".attention.layer_norm_epsilon", float)
        return layer_norm(self.tape, name, x, gain, bias, epsilon, [gain_tensor, bias_tensor])

    def residual(self, x: Floats, update: Floats, scale: float = 0.0) -> Floats:
        """Add `update` to `x` in place, times `scale` unless that is 0."""
        if scale:
            return elementwise.apply(self.tape, "residual", elementwise.add_scaled, x, update, scale)
        return elementwise.apply(self.tape, "residual", elementwise.add, x, update)

    def last_token(self, name: str, x: Floats) -> Floats:
        """Drop all tokens but the last, unless the logits of all are wanted."""
        self.tape.last_token_only = True
        return x if self.all_logits else elementwise.last_row(self.tape, name, x)

    def unembed(self, x: Floats) -> Floats:
        """Compute logits with the output matrix, or with the embedding if the two are tied."""
        name = "output.weight" if self.has("output.weight") else "token_embd.weight"
        weight = self.tensor(name, self.file.vocabulary_size, self.width)
        return self.biased("output", matmul(self.tape, "output", weight, x))

    def head(self, x: Floats, norm: str = "output_norm") -> Floats:
        """Turn the last layer's output into logits."""
        return self.unembed(self.norm(norm, self.last_token(norm, x)))

    def capped(self, logits: Floats) -> Floats:
        """Apply the file's soft cap to the logits, if it has one."""
        cap = self.file.get(".final_logit_softcapping", float, 0.0)
        return elementwise.apply(self.tape, "output_scale", elementwise.softcap, logits, cap) if cap else logits
