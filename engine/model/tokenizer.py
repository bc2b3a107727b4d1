"""Text to token ids and back, from the vocabulary in the model file, with llama.cpp's results."""

import unicodedata
from functools import cached_property

import numpy as np
from gguf import TokenType

from llmtop.engine.common.errors import InputError
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.merging import merge
from llmtop.engine.model.pretokenizers import PRETOKENIZERS, Pretokenizer

SPACE = "▁"
NO_VOCABULARY = ("none", "no_vocab")  # values of tokenizer.ggml.model
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# Files often name only one of their end tokens, so llama.cpp knows these by their text.
END_TEXTS = (
    *(b"<|eot_id|>", b"<|eom_id|>", b"<|im_end|>", b"<|end|>", b"<|return|>", b"<|call|>", b"<|endoftext|>"),
    *(b"<|end_of_text|>", b"<end_of_turn>", b"</s>", b"<eos>", b"<turn|>", b"<|tool_response>", b"<EOT>"),
    "<｜end▁of▁sentence｜>".encode(),
)

# Byte-level vocabularies spell every byte as a printable character: itself, or the next free one from U+0100.
PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
CHARACTER_OF_BYTE = {byte: byte for byte in PRINTABLE} | {
    byte: 0x100 + index for index, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}
BYTE_OF_CHARACTER = {chr(character): bytes([byte]) for byte, character in CHARACTER_OF_BYTE.items()}
# SentencePiece has a token for each byte, such as <0x0A>, to spell what no other token holds.
BYTE_TOKENS = {b"<0x%02X>" % byte: bytes([byte]) for byte in range(256)}


class Tokenizer:
    """Shows the tokens of any vocabulary. Subclasses can also encode text."""

    default_bos: int | None = None
    default_eos: int | None = None
    default_adds_bos = False

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.tokens = file.strings("tokenizer.ggml.tokens").read() if file.has("tokenizer.ggml.tokens") else []
        if "token_embd.weight" in file.tensors:  # Ollama lists image tokens that have no embedding
            del self.tokens[file.vocabulary_size :]
        types = file.numbers("tokenizer.ggml.token_type", len(self.tokens))
        self.types = np.full(len(self.tokens), TokenType.NORMAL) if types is None else types[: len(self.tokens)]
        self.bos = self.named_token("bos", self.default_bos)
        self.eos = self.named_token("eos", self.default_eos)

    def named_token(self, role: str, default: int | None = None) -> int | None:
        """Give the id of the token with a role such as "bos". An id outside the vocabulary counts as missing."""
        named = self.file.get(f"tokenizer.ggml.{role}_token_id", int, -1)
        for token in (named, default):
            if token is not None and 0 <= token < len(self.tokens):
                return token
        return None

    @cached_property
    def ids(self) -> dict[bytes, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @property
    def adds_bos(self) -> bool:
        return self.file.get("tokenizer.ggml.add_bos_token", bool, self.default_adds_bos)

    @cached_property
    def end_texts(self) -> list[bytes]:
        """The well-known spellings of end tokens that this vocabulary has."""
        texts = [text for text in END_TEXTS if text in self.ids]
        if b"</s>" in texts and b"<|tool_response>" in texts:  # In Gemma 4, </s> is an HTML tag.
            texts.remove(b"</s>")
        return texts

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end an answer."""
        named = (self.eos, self.named_token("eot"), self.named_token("eom"))
        texts = set(self.end_texts)
        if b"<|return|>" in self.ids:  # In gpt-oss, <|end|> only closes one message of an answer.
            texts.discard(b"<|end|>")
        ends = [token for token in named if token is not None]
        ends += [self.ids[text] for text in texts]
        return frozenset(ends + self.listed_end_tokens())

    def listed_end_tokens(self) -> list[int]:
        """Ollama's files list their end tokens under a key that llama.cpp does not read."""
        listed = self.file.numbers("tokenizer.ggml.eos_token_ids", 0)
        return [] if listed is None else listed.tolist()

    @cached_property
    def specials(self) -> list[tuple[str, int]]:
        """The text and id of each token that is found in the text before anything is merged, longest first."""
        tokens = set(np.flatnonzero(np.isin(self.types, SPECIAL_TYPES)).tolist())
        tokens.update(self.ids[text] for text in self.end_texts)
        ordered = sorted(tokens, key=lambda token: (-len(self.tokens[token]), token))
        return [(self.tokens[token].decode(errors="replace"), token) for token in ordered if self.tokens[token]]

    def encode(self, text: str) -> list[int]:
        """Give the ids of `text`, with BOS and EOS where llama.cpp adds them."""
        ids = [self.bos] if self.adds_bos and self.bos is not None else []
        ids += self.encode_verbatim(text)
        if self.eos is not None and self.file.get("tokenizer.ggml.add_eos_token", bool, False):
            ids.append(self.eos)
        return ids

    def encode_verbatim(self, text: str) -> list[int]:
        """Give the ids of `text` alone. Special tokens are cut out first, and the text between them is merged."""
        if (scheme := self.file.get("tokenizer.ggml.metaspace.prepend_scheme", str, "never")) != "never":
            raise self.cannot_encode(f"metaspace {scheme}")
        parts: list[str | int] = [text]
        for special, token in self.specials:
            if special in text:
                parts = [piece for part in parts for piece in self.cut_out(part, special, token)]
        ids = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part:
                ids += self.encode_plain(part)
        return ids

    def cut_out(self, part: str | int, special: str, token: int) -> list[str | int]:
        """Split a text at each `special`, and put that token's id between the pieces. An id stays as it is."""
        if isinstance(part, int):
            return [part]
        first, *rest = part.split(special)
        is_phi3 = any(name in self.file.name.lower() for name in ("phi-3", "phi3"))
        if is_phi3 and special not in ("<unk>", "<s>", "<|endoftext|>"):  # its specials swallow the space after them
            rest = [text.lstrip(" \t\n\v\f\r") for text in rest]
        pieces: list[str | int] = [first]
        for text in rest:
            pieces += [token, text]
        return pieces

    def encode_plain(self, text: str) -> list[int]:
        """Give the ids of text that holds no special token."""
        raise self.cannot_encode(self.file.get("tokenizer.ggml.model", str, "none"))

    def cannot_encode(self, name: str) -> InputError:
        if name in NO_VOCABULARY:
            return InputError(f"{self.file.path} has no tokenizer. Give --ids or --prompt-tokens.")
        remedy = "Try --engine llama.cpp, or give --ids or --prompt-tokens."
        if self.file.upstream_refuses:
            remedy = "Give --ids or --prompt-tokens."
        return InputError(f"The numpy engine cannot encode text with the tokenizer '{name}'. {remedy}")

    def piece(self, token: int) -> bytes:
        """Give the bytes that a token adds to the text. They may be part of a character."""
        if token >= len(self.tokens):  # the embedding is padded past the vocabulary
            return f"[{token}]".encode()
        text = self.tokens[token]
        if self.types[token] == TokenType.BYTE and text in BYTE_TOKENS:
            return BYTE_TOKENS[text]
        return self.unescape(text) if self.types[token] == TokenType.NORMAL else text

    def label(self, token: int) -> str:
        """Give a token's text for display. Bytes that make no whole character are escaped."""
        return self.piece(token).decode(errors="backslashreplace")

    def unescape(self, text: bytes) -> bytes:
        return text.replace(SPACE.encode(), b" ")

    def look_up(self, symbols: list[bytes]) -> list[int]:
        """Give the ids of merged symbols. A symbol that is no token is spelled in byte tokens."""
        ids = []
        for symbol in symbols:
            spelling = [symbol] if symbol in self.ids else [b"<0x%02X>" % byte for byte in symbol]
            ids += [self.ids[text] for text in spelling if text in self.ids]
        return ids


class SentencePiece(Tokenizer):
    """The tokenizer of Llama 2, Mistral and Gemma 3. It first merges the pair whose token has the highest score."""

    default_bos = 1
    default_eos = 2
    default_adds_bos = True

    def encode_plain(self, text: str) -> list[int]:
        ids = self.ids
        scores = self.file.numbers("tokenizer.ggml.scores", len(self.tokens))

        def rank(left: bytes, right: bytes) -> float | None:
            token = ids.get(left + right)
            if token is None:
                return None
            return 0.0 if scores is None else -float(scores[token])

        prefix = " " if self.file.get("tokenizer.ggml.add_space_prefix", bool, True) else ""
        return self.look_up(merge((prefix + text).replace(" ", SPACE), rank))


class BytePairs(Tokenizer):
    """Byte-pair encoding, which merges pairs in the order in which the file lists them."""

    @cached_property
    def ranks(self) -> dict[bytes, int]:
        """The place of each merge in the file's list, by its two halves with a space between them."""
        merges = self.file.strings("tokenizer.ggml.merges").read()
        return dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))  # the first of two twins wins

    def encode_word(self, word: str, *, whole: bool) -> list[int]:
        """Merge a word from its characters. With `whole`, a word that is a token is taken as it is."""
        if whole and word.encode() in self.ids:
            return [self.ids[word.encode()]]
        return self.look_up(merge(word, lambda left, right: self.ranks.get(left + b" " + right)))


class ByteLevel(BytePairs):
    """Byte-pair encoding as in GPT-2: the text is cut into words, and each word is merged from its bytes."""

    default_bos = default_eos = 11  # llama.cpp's choice for a file that names neither

    @cached_property
    def pretokenizer(self) -> Pretokenizer:
        name = self.file.get("tokenizer.ggml.pre", str, "") or "default"
        if name not in PRETOKENIZERS:
            raise self.cannot_encode(name)
        return PRETOKENIZERS[name]

    @property
    def adds_bos(self) -> bool:
        return self.file.get("tokenizer.ggml.add_bos_token", bool, self.pretokenizer.adds_bos)

    def encode_plain(self, text: str) -> list[int]:
        if self.file.get("tokenizer.ggml.normalizer.nfc", bool, False):
            text = unicodedata.normalize("NFC", text)
        words = self.pretokenizer.split(text)
        spelled = {word: word.encode().decode("latin-1").translate(CHARACTER_OF_BYTE) for word in words}
        ids = {
            word: self.encode_word(spelling, whole=self.pretokenizer.whole_words) for word, spelling in spelled.items()
        }
        return [token for word in words for token in ids[word]]

    def unescape(self, text: bytes) -> bytes:
        return b"".join(BYTE_OF_CHARACTER.get(c) or c.encode() for c in text.decode(errors="replace"))


class Gemma4(BytePairs):
    """Byte-pair encoding of whole lines, with SentencePiece's spelling of spaces and bytes."""

    @property
    def adds_bos(self) -> bool:
        return True  # llama.cpp overrules the file

    def encode_plain(self, text: str) -> list[int]:
        lines = Pretokenizer((r"\n+",)).split(text.replace(" ", SPACE))
        return [token for line in lines for token in self.encode_word(line, whole=line[0] == "\n")]


TOKENIZERS: dict[str, type[Tokenizer]] = {"llama": SentencePiece, "gpt2": ByteLevel, "gemma4": Gemma4}


def load_tokenizer(file: ModelFile) -> Tokenizer:
    return TOKENIZERS.get(file.get("tokenizer.ggml.model", str, "none"), Tokenizer)(file)
