import pytest
from gguf import LlamaFileType

from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.summary import describe_model
from llmtop.engine.records.descriptions import ModelInfo
from scripts.random_models import Spec, quantize, write_model
from tests.helpers import run


def test_a_narrow_gemma_is_called_what_llama_cpp_quantized_it_to(family, tmp_path):
    pytest.importorskip("llama_cpp")
    path = quantize(family("gemma3"), tmp_path / "small.gguf", "Q4_K_M")
    model = describe_model(ModelFile(path))
    assert next(iter(model.types)) in ("Q8_0", "Q5_0")  # Its rows fit no block of Q4_K.
    assert model.main_type == "Q4_K_M"
    assert " of Q4_K_M" in run("profile", path, "-t", 1, "-n", 2).stdout


@pytest.mark.parametrize(
    ("kind", "file_type", "name"),
    [
        ("Q8_0", LlamaFileType.MOSTLY_Q4_K_M.value, "Q4_K_M"),
        ("Q8_0", LlamaFileType.MOSTLY_F16.value, "Q8_0"),
        ("F32", LlamaFileType.MOSTLY_Q4_K_M.value, "F32"),
        ("Q8_0", 999, "Q8_0"),
        ("Q8_0", "text", "Q8_0"),
        ("Q8_0", None, "Q8_0"),
    ],
)
def test_a_stale_or_unknown_file_type_gives_way_to_the_tensors(tmp_path, kind, file_type, name):
    path = write_model(tmp_path / "model.gguf", Spec(kind=kind, keys={"general.file_type": file_type}))
    assert describe_model(ModelFile(path)).main_type == name


def test_a_mix_without_a_name_lists_its_large_types():
    model = ModelInfo(name="gemma", weight_bytes=100, types={"Q8_0": 70, "Q5_0": 20, "Q4_K": 9, "F32": 1})
    assert model.main_type == "Q8_0+Q5_0+Q4_K"
