import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends import fitting, open_backend
from llmtop.engine.model.file import ModelFile
from scripts.random_models import Spec, write_model
from tests.helpers import our_logits


def test_the_header_reads_as_ggufs_reader_reads_it(tiny):
    ours, theirs = ModelFile(tiny), gguf.GGUFReader(tiny)
    for tensor in theirs.tensors:
        mine = ours.tensors[tensor.name]
        assert (mine.shape[::-1], mine.type) == (tuple(tensor.shape), tensor.tensor_type.name)
        assert mine.data.tobytes() == tensor.data.tobytes()
    assert [t.decode() for t in ours.strings("tokenizer.ggml.tokens").read()] == theirs.fields[
        "tokenizer.ggml.tokens"
    ].contents()


def with_type(data, number):
    place = data.index(b"token_embd.weight") + 17 + 4 + 16
    return data[:place] + struct.pack("<I", number) + data[place + 4 :]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html>", "web page"),
        (lambda data: b"tjgg" + data[4:], "old GGML"),
        (lambda data: b"PK\3\4", "not a GGUF"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "obsolete"),
        (lambda data: b"GGUF\4\0\0\0" + data[8:], "Update llmtop"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "the limit is"),
        (lambda data: with_type(data, 31), "has removed"),
    ],
)
def test_bad_files_name_their_cause(tiny, tmp_path, change, cause):
    (path := tmp_path / "model.gguf").write_bytes(change(tiny.read_bytes()))
    with pytest.raises(InputError, match=cause):
        ModelFile(path)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (Spec("clip"), "projector"),
        (Spec("nomic-bert"), "embedding"),
        (Spec("qwen3", keys={".pooling_type": 3}), "embedding"),
        (Spec(keys={"general.type": "adapter"}), "LoRA"),
        (Spec(keys={"general.type": "imatrix"}), "importance matrix"),
    ],
)
def test_gguf_files_that_are_no_language_models(tmp_path, spec, cause):
    with pytest.raises(InputError, match=cause):
        ModelFile(write_model(tmp_path / "model.gguf", spec))


def test_version_2_and_shards_give_the_same_logits(tiny, tmp_path):
    expected = our_logits(tiny)
    (old := tmp_path / "old é.GGUF").write_bytes(b"GGUF\2" + tiny.read_bytes()[5:])
    write_model(tmp_path / "model.gguf", Spec(kind="Q8_0"), split_max_tensors=8)
    shards = sorted(tmp_path.glob("model-*"))
    assert len(shards) == 3
    for path in (old, *shards):
        np.testing.assert_array_equal(our_logits(path), expected)
    shards[1].unlink()
    with pytest.raises(InputError, match=r"00002-of-00003\.gguf is missing"):
        ModelFile(shards[0])


def test_what_cannot_fit_is_refused_before_it_loads(tiny, monkeypatch):
    monkeypatch.setattr(fitting, "free_memory", lambda: 50_000_000)
    with pytest.raises(InputError, match=r"does not fit in memory.*smaller context"):
        open_backend(ModelFile(tiny), Settings(context=1 << 20))


def test_mutated_headers_meet_only_clean_refusals(tmp_path):
    command = [sys.executable, "-m", "tests.engine.model.mutate", str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3], timeout=600)
    assert result.returncode == 0, result.stderr
    refused, opened = map(int, result.stdout.split())
    assert refused > 300 and opened > 100
