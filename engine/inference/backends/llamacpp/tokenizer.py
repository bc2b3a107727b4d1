"""llama.cpp's own tokenizer, so that its engine takes text for every model that it can run."""

import ctypes
import weakref

from llmtop.engine.inference.backends.llamacpp.library import Library, load_library
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import NO_VOCABULARY, Tokenizer

NO_TOKEN = -1


class LlamaCppTokenizer(Tokenizer):
    """Loads the vocabulary alone, because the prompt's length is needed before the model is opened."""

    def __init__(self, file: ModelFile, library: Library) -> None:
        super().__init__(file)
        self.api = library.api
        params = library.default_model_params()
        params.vocab_only = True
        model = library.load_model(file, params, use_gpu=False)
        weakref.finalize(self, self.api.llama_model_free, model)

        self.vocab = self.api.llama_model_get_vocab(model)
        self.size: int = self.api.llama_vocab_n_tokens(self.vocab)
        self.bos = token_or_none(self.api.llama_vocab_bos(self.vocab))
        self.eos = token_or_none(self.api.llama_vocab_eos(self.vocab))

        # Asking about every token is slow, so it is done now and not between two steps.
        ends = [token for token in range(self.size) if self.api.llama_vocab_is_eog(self.vocab, token)]
        self.end_tokens = frozenset(ends + self.listed_end_tokens())

    @property
    def adds_bos(self) -> bool:
        return bool(self.api.llama_vocab_get_add_bos(self.vocab))

    def encode(self, text: str) -> list[int]:
        return self.tokenize(text, add_special=True)

    def encode_verbatim(self, text: str) -> list[int]:
        return self.tokenize(text, add_special=False)

    def tokenize(self, text: str, *, add_special: bool) -> list[int]:
        data = text.encode()
        parse_special = True
        # Given too little room, llama.cpp returns the negative of what it needs.
        count = -self.api.llama_tokenize(self.vocab, data, len(data), None, 0, add_special, parse_special)
        ids = (ctypes.c_int32 * count)()
        self.api.llama_tokenize(self.vocab, data, len(data), ids, count, add_special, parse_special)
        return list(ids)

    def piece(self, token: int) -> bytes:
        if token >= self.size:
            return super().piece(token)
        spaces_to_strip = 0
        show_special = True
        length = -self.api.llama_token_to_piece(self.vocab, token, None, 0, spaces_to_strip, show_special)
        if length == 0:  # llama.cpp prints nothing for an unused token, but a list of candidates must show it.
            return super().piece(token)
        piece = ctypes.create_string_buffer(length)
        self.api.llama_token_to_piece(self.vocab, token, piece, length, spaces_to_strip, show_special)
        return piece.raw


def token_or_none(token: int) -> int | None:
    return None if token == NO_TOKEN else token


def load_tokenizer(file: ModelFile, library_folder: str | None) -> Tokenizer:
    """Give llama.cpp's tokenizer. Without a vocabulary it would abort on text, so ours refuses the text."""
    if file.get("tokenizer.ggml.model", str, "none") in NO_VOCABULARY:
        return Tokenizer(file)
    return LlamaCppTokenizer(file, load_library(library_folder))
