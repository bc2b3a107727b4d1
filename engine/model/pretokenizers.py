"""How each family cuts text into words before byte-pair merging, by the file's `tokenizer.ggml.pre`."""

from dataclasses import dataclass

import regex

CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # one space or sign may lead a word
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp tells letter case apart in ASCII only, and token ids must equal its own.
UPPER = r"[[\p{L}\p{M}]--[a-z]]"
LOWER = r"[[\p{L}\p{M}]--[A-Z]]"


def words(letter: str, digits: str) -> str:
    """Build the pattern of Llama 3 and Qwen, which differ in what a letter is and in how many digits go together."""
    return rf"{CONTRACTION}|{LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_words(suffix: str, digits: str) -> str:
    """Build the pattern of GPT-4o and Tekken, in which a capital after a small letter begins a new word."""
    word = rf"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


@dataclass(frozen=True)
class Pretokenizer:
    """Cuts text into words. No token reaches across two of them."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False  # when the file does not say

    def split(self, text: str) -> list[str]:
        pieces = [text]
        for pattern in self.patterns:
            cut = regex.compile(f"({pattern})", regex.V1).split
            pieces = [part for piece in pieces for part in cut(piece) if part]
        return pieces


LLAMA3 = words(r"\p{L}", r"\p{N}{1,3}")
# Each key lists the names that share a pre-tokenizer, with spaces between them.
FAMILIES = {
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": Pretokenizer((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Pretokenizer((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Pretokenizer(
        (LLAMA3,), whole_words=True, adds_bos=True
    ),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "dbrx smaug-bpe": Pretokenizer((LLAMA3,)),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open": Pretokenizer((words(r"\p{L}", r"\p{N}"),)),
    "qwen35": Pretokenizer((words(r"\p{L}\p{M}", r"\p{N}"),)),
    "tekken pixtral": Pretokenizer((cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": Pretokenizer((cased_words(f"(?:{CONTRACTION})?", r"\p{N}{1,3}"),)),
}
PRETOKENIZERS = {name: family for names, family in FAMILIES.items() for name in names.split()}
