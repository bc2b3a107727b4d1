"""What the worker's memory is used for, and what a longer context would take."""

from collections.abc import Sequence

from engine.analysis.results import MemoryUse
from engine.records.stages import Stage


def split(use: MemoryUse) -> dict[str, float | None]:
    """Megabytes. Where the system does not say which weights are resident, the rest is not known either."""
    parts = {"weights": use.weights_resident_mb, "KV": use.kv_cache_mb, "scratch": use.scratch_mb}
    if use.rss_mb is None or use.weights_resident_mb is None:
        return parts | {"other": None}
    return parts | {"other": max(0.0, use.rss_mb - sum(mb or 0 for mb in parts.values()))}


def projected_cache_bytes(stages: Sequence[Stage], context: int) -> int | None:
    """Counted from what each token stores. Recurrent state, which does not grow, is left out."""
    return context * sum(stage.cost.bytes.per_token for stage in stages if stage.label == "kv_store") or None
