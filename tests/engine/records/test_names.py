import pytest

from llmtop.engine.records.descriptions import ModelInfo
from llmtop.engine.records.names import short_names, without_folders


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        (["/x/a/m.gguf", "/x/b/m.gguf", "c/x.gguf"], ["a/m", "b/m", "x"]),
        (["m.gguf", "old/m.gguf"], ["m.gguf", "old/m"]),
        (["m.gguf", "m.gguf"], ["m", "m"]),
        (["demo", "ollama:me/qwen:4b", "org/repo:Q8_0"], ["demo", "ollama:me/qwen:4b", "repo:Q8_0"]),
        (["big-00001-of-00003.gguf"], ["big"]),
    ],
)
def test_names_are_short_and_distinct(sources, names):
    assert short_names(sources) == names


def test_a_model_is_called_what_was_typed_or_else_by_its_file():
    assert ModelInfo(name="Meta", given_name=without_folders("~/hf/smol/"), path="/c/1.gguf").short_name == "smol"
    assert ModelInfo(name="Meta", path="C:\\models\\smol.gguf").short_name == "smol.gguf"
    assert ModelInfo(name="Meta", path="/blobs/sha256-" + "a" * 64).short_name == "Meta"
    assert ModelInfo(name="Meta").short_name == "Meta"
