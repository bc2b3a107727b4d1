"""Writes docs/schemas/ from the types that read and write each format: `python -m scripts.schemas`."""

import json
from pathlib import Path
from typing import Any

import msgspec

from llmtop.engine.analysis.diff import Diff
from llmtop.engine.analysis.report_format import History, Report
from llmtop.engine.bench.benchmark_format import Benchmark
from llmtop.engine.bench.tune.tuning_format import Tuning
from llmtop.engine.bench.verify_format import Verification
from llmtop.engine.inference.profiling.logits_format import Logits
from llmtop.engine.records.layout import Document, Stream

FOLDER = Path(__file__).parent.parent / "docs/schemas"
FORMATS = {
    "recording": Document,
    "recording-v2": Stream,
    "report": Report,
    "history": History,
    "diff": Diff,
    "logits": Logits,
    "verify": Verification,
    "bench": Benchmark,
    "tune": Tuning,
}


def nanoseconds(_kind: type) -> dict[str, Any]:
    """Give the schema of an array of stage times, which is the only type here that msgspec does not know."""
    return {"type": "array", "items": {"type": "integer", "minimum": 0}}


def null_last(node: dict[str, Any]) -> dict[str, Any]:
    """Put null last among a node's alternatives, since releases of msgspec order them differently."""
    node.get("anyOf", []).sort(key=lambda alternative: alternative == {"type": "null"})
    return node


def schema_text(kind: type) -> str:
    """Give the content of one type's file in docs/schemas."""
    unordered = json.dumps(msgspec.json.schema(kind, schema_hook=nanoseconds))
    schema = json.loads(unordered, object_hook=null_last)  # Parsing visits every node.
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1) + "\n"


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, kind in FORMATS.items():
        (FOLDER / f"{name}.json").write_text(schema_text(kind))
