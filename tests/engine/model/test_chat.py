"""The expected texts are what `transformers` renders, except that it has no `do`."""

import pytest

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.chat import encode_chat, render
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import load_tokenizer
from scripts.random_models import Spec, write_model

RENDERED = {
    "{% if tools is not none %}tools{% else %}no tools{% endif %}": "no tools",
    "{{ documents is defined }} {{ documents is none }}": "True True",
    "{{ 2**3 }} {{ 2**-1 }} {{ 4096 * 4096 }} {{ 1.5 * 2 }} {{ 2 * 'ab' }}": "8 0.5 16777216 3.0 abab",
    "{{ {'b': '<é>', 'a': 1} | tojson }}": '{"b": "<é>", "a": 1}',
    "{{ 'é' | tojson(true) }} {{ [1] | tojson(indent=1) }}": '"\\u00e9" [\n 1\n]',
    "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}": "21",
    "{% for n in [1, 2] %}\n  {% if n == 2 %}{% break %}{% endif %}\n{{ n }}\n{% endfor %}\n": "1\n",
    "{% set turns = cycler('a', 'b') %}{% do turns.next() %}{{ turns.current }}": "b",
}


@pytest.mark.parametrize("template", RENDERED)
def test_templates_render_as_in_transformers(template):
    assert render(template, "hello", "", "") == RENDERED[template]


@pytest.mark.parametrize("expression", ["9 ** 99999999", "(2 ** 8000) ** 8000", "[0] * 2 ** 40", "2 ** 40 * 'x'"])
def test_huge_powers_and_products_are_refused(expression):
    with pytest.raises(InputError, match="huge value"):
        render("{{ " + expression + " }}", "hello", "", "")


def test_a_template_knows_the_special_tokens_that_the_file_names(tmp_path):
    template = "{{ unk_token }}{{ pad_token }}{% if mask_token is defined %}a{% endif %}"
    keys = {"tokenizer.chat_template": template}
    keys |= {"tokenizer.ggml.unknown_token_id": 0, "tokenizer.ggml.padding_token_id": 2}
    tokenizer = load_tokenizer(ModelFile(write_model(tmp_path / "model.gguf", Spec(keys=keys))))
    assert [tokenizer.label(token) for token in encode_chat(tokenizer, "a")] == ["<s>", "<unk>", "</s>"]
