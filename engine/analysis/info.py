"""What a model's header says of its size and of its speed on this machine. All of it is counted, nothing is run."""

from msgspec import Struct

from engine.model.file import ModelFile
from engine.model.footprint import footprint
from engine.model.summary import describe_model
from engine.records.descriptions import ModelInfo, Peaks


class TensorRow(Struct):
    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int


class Info(ModelInfo, frozen=True, kw_only=True):
    bits_per_weight: float | None
    bytes_per_token: int
    context: int
    kv_bytes_per_token: int
    kv_bytes_at_context: int
    recurrent_bytes: int
    needed_bytes: int
    free_bytes: int
    fits: bool
    peak_gb_s: float | None
    ceiling_tok_s: float | None  # the measured bandwidth ÷ the bytes that a token reads
    tensors: list[TensorRow]


def describe(file: ModelFile, context: int, cache_type: str, free_bytes: int, peaks: Peaks | None) -> Info:
    model, sizes = describe_model(file), footprint(file, cache_type)
    needed = sum(tensor.data.nbytes for tensor in file.running_tensors().values()) + sizes.state_at(context)
    return Info(
        **{name: getattr(model, name) for name in model.__struct_fields__},
        bits_per_weight=8 * model.weight_bytes / model.parameters if model.parameters else None,
        bytes_per_token=sizes.bytes_per_token,
        context=context,
        kv_bytes_per_token=sizes.cache_per_token,
        kv_bytes_at_context=sizes.cache_per_token * context,
        recurrent_bytes=sizes.recurrent_bytes,
        needed_bytes=needed,
        free_bytes=free_bytes,
        fits=needed <= free_bytes,
        peak_gb_s=peaks.gb_s if peaks else None,
        ceiling_tok_s=peaks.gb_s * 1e9 / sizes.bytes_per_token if peaks and sizes.bytes_per_token else None,
        tensors=[TensorRow(t.name, t.shape, t.type, t.data.nbytes) for t in file.tensors.values()],
    )
