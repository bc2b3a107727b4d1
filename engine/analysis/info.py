"""What a model's header says of its size and of its speed on this machine. All of it is counted, nothing is run."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict, replace

from llmtop.engine.analysis.context_cost import ContextCost, ceiling, largest_context
from llmtop.engine.analysis.offload import GpuFit, fit_on
from llmtop.engine.analysis.prediction import Prediction, Predictor
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.footprint import cache_reads, footprint
from llmtop.engine.model.summary import describe_model
from llmtop.engine.model.windows import sliding_windows
from llmtop.engine.records.descriptions import ModelInfo, Peaks
from llmtop.engine.records.readings import DeviceCounters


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
    memory_bytes: int  # what `fits` is judged by: the amount that the user gave, or else `free_bytes`
    fits: bool
    largest_context: int  # that fits, and no longer than the trained one; 0 if the weights leave no room
    contexts: list[ContextCost]  # from the shortest to the longest, `context` among them
    peak_gb_s: float | None
    ceiling_tok_s: float | None  # the measured bandwidth ÷ the bytes that a token reads at the end of the context
    empty_ceiling_tok_s: float | None  # the same for the first token
    tensors: list[TensorRow]
    gpus: list[GpuFit]
    predicted: Prediction | None = None  # with --like


class SideBySide(Struct):
    """The result of `llmtop info` for several models, which is also its JSON format."""

    models: list[Info]


def describe(
    file: ModelFile,
    context: int,
    cache_type: str,
    free_bytes: int,
    peaks: Peaks | None,
    gpus: Sequence[DeviceCounters] = (),
    *,
    other_lengths: Sequence[int] = (),
    memory_bytes: int | None = None,
    given_name: str = "",
    predictor: Predictor | None = None,
) -> Info:
    """Count what a model needs with a context of this length, and what the other lengths would cost."""
    model = replace(describe_model(file), given_name=given_name)
    sizes = footprint(file, cache_type)
    windows = sliding_windows(file)
    weight_bytes = sum(tensor.data.nbytes for tensor in file.running_tensors().values())
    budget = free_bytes if memory_bytes is None else memory_bytes

    def cost_of(length: int) -> ContextCost:
        state_bytes = sizes.state_at(length)
        bytes_read = sizes.bytes_per_token + cache_reads(file, sizes, length)
        return ContextCost(
            context=length,
            state_bytes=state_bytes,
            needed_bytes=weight_bytes + state_bytes,
            fits=weight_bytes + state_bytes <= budget,
            bytes_read=bytes_read,
            ceiling_tok_s=ceiling(peaks, bytes_read),
            past_trained_context=length > (model.trained_context or length),
        )

    chosen = cost_of(context)
    lengths = sorted({context, *other_lengths})
    return Info(
        **asdict(model),
        bits_per_weight=8 * model.weight_bytes / model.parameters if model.parameters else None,
        bytes_per_token=sizes.bytes_per_token,
        context=context,
        past_trained_context=chosen.past_trained_context,
        sliding_window=max(windows.values(), default=None),
        windowed_layers=len(windows),
        kv_bytes_per_token=sizes.cache_per_token,
        kv_bytes_at_context=chosen.state_bytes - sizes.recurrent_bytes,
        kv_bytes_without_windows=sizes.cache_per_token * context,
        state_bytes_read=chosen.bytes_read - sizes.bytes_per_token,
        recurrent_bytes=sizes.recurrent_bytes,
        needed_bytes=chosen.needed_bytes,
        free_bytes=free_bytes,
        memory_bytes=budget,
        fits=chosen.fits,
        largest_context=largest_context(sizes, budget - weight_bytes, model.trained_context),
        contexts=[cost_of(length) for length in lengths],
        peak_gb_s=peaks.gb_s if peaks else None,
        ceiling_tok_s=chosen.ceiling_tok_s,
        empty_ceiling_tok_s=ceiling(peaks, sizes.bytes_per_token + sizes.recurrent_bytes),
        tensors=[TensorRow(t.name, t.shape, t.type, t.data.nbytes) for t in file.tensors.values()],
        gpus=[fit_on(gpu, file, sizes.layer_states_at(context)) for gpu in gpus if sizes.layers],
        predicted=predictor.predict(file, lengths) if predictor else None,
    )
