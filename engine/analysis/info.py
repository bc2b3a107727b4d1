"""What a model's header says of its size and of its speed on this machine. All of it is counted, nothing is run."""

from collections.abc import Sequence

from msgspec import Struct

from engine.analysis.offload import GpuFit, fit_on
from engine.model.file import ModelFile
from engine.model.footprint import cache_reads, footprint
from engine.model.summary import describe_model
from engine.model.windows import sliding_windows
from engine.records.descriptions import ModelInfo, Peaks
from engine.records.readings import DeviceCounters


class TensorRow(Struct):
    """One tensor of the file."""

    name: str
    shape: tuple[int, ...]
    type: str
    bytes: int


class Info(ModelInfo, frozen=True, kw_only=True):
    """The result of `llmtop info`, which is also its JSON format."""

    bits_per_weight: float | None
    bytes_per_token: int  # of weights
    context: int
    past_trained_context: bool
    sliding_window: int | None
    windowed_layers: int
    kv_bytes_per_token: int  # until the windows are full
    kv_bytes_at_context: int  # as llama.cpp keeps it
    kv_bytes_without_windows: int  # as the numpy engine keeps it, and llama.cpp with --swa-full
    state_bytes_read: int  # of KV cache and recurrent state, by a token at the end of the context
    recurrent_bytes: int
    needed_bytes: int
    free_bytes: int
    fits: bool
    peak_gb_s: float | None
    ceiling_tok_s: float | None  # the measured bandwidth ÷ the bytes that a token reads at the end of the context
    empty_ceiling_tok_s: float | None  # the same for the first token
    tensors: list[TensorRow]
    gpus: list[GpuFit]


def ceiling(peaks: Peaks | None, bytes_read: int) -> float | None:
    """Give the tokens a second at which reading these bytes for each would take all the time."""
    return peaks.gb_s * 1e9 / bytes_read if peaks and bytes_read else None


def describe(
    file: ModelFile,
    context: int,
    cache_type: str,
    free_bytes: int,
    peaks: Peaks | None,
    gpus: Sequence[DeviceCounters] = (),
) -> Info:
    """Count what a model needs with a context of this length."""
    model = describe_model(file)
    sizes = footprint(file, cache_type)
    windows = sliding_windows(file)
    state = sizes.state_at(context)
    state_read = cache_reads(file, sizes, context)
    needed = sum(tensor.data.nbytes for tensor in file.running_tensors().values()) + state
    return Info(
        **{name: getattr(model, name) for name in model.__struct_fields__},
        bits_per_weight=8 * model.weight_bytes / model.parameters if model.parameters else None,
        bytes_per_token=sizes.bytes_per_token,
        context=context,
        past_trained_context=context > (model.trained_context or context),
        sliding_window=max(windows.values(), default=None),
        windowed_layers=len(windows),
        kv_bytes_per_token=sizes.cache_per_token,
        kv_bytes_at_context=state - sizes.recurrent_bytes,
        kv_bytes_without_windows=sizes.cache_per_token * context,
        state_bytes_read=state_read,
        recurrent_bytes=sizes.recurrent_bytes,
        needed_bytes=needed,
        free_bytes=free_bytes,
        fits=needed <= free_bytes,
        peak_gb_s=peaks.gb_s if peaks else None,
        ceiling_tok_s=ceiling(peaks, sizes.bytes_per_token + state_read),
        empty_ceiling_tok_s=ceiling(peaks, sizes.bytes_per_token + sizes.recurrent_bytes),
        tensors=[TensorRow(t.name, t.shape, t.type, t.data.nbytes) for t in file.tensors.values()],
        gpus=[fit_on(gpu, file, sizes.layer_states_at(context)) for gpu in gpus if sizes.layers],
    )
