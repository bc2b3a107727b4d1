"""From the load that the user asked for to token ids."""

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.settings import Load
from llmtop.engine.model.file import ModelFile
from llmtop.engine.model.tokenizer import Tokenizer

DEFAULT_PROMPT = "Explain, step by step, how a computer turns a line of text into numbers and back again."
FILLER_START = 300  # past the control and byte tokens that begin many vocabularies
FILLER_STRIDE = 7919  # a prime, so that the filler visits the whole vocabulary and, with it, all experts


def filler(count: int, vocabulary: int) -> list[int]:
    """Make a fixed prompt that needs no tokenizer."""
    return [(FILLER_START + FILLER_STRIDE * position) % vocabulary for position in range(count)]


def check_audio(file: ModelFile, load: Load) -> None:
    """Refuse a speech model without audio, and audio for a text model."""
    if file.is_speech_model and load.audio is None:
        raise InputError(f"{file.name} transcribes speech. Give it some with --audio FILE.")
    if load.audio is not None and not file.is_speech_model:
        raise InputError(f"{file.name} is a text model. Leave out --audio, or use one such as openai/whisper-tiny.")


def prompt_ids(tokenizer: Tokenizer, load: Load) -> list[int]:
    """Give the ids of the load's prompt, in whichever way it was given, and check that the model has them."""
    vocabulary = tokenizer.file.vocabulary_size
    if load.ids is not None:
        ids = list(load.ids)
    elif load.prompt_tokens is not None:
        ids = filler(load.prompt_tokens, vocabulary)
    else:
        ids = encode(tokenizer, DEFAULT_PROMPT if load.prompt is None else load.prompt, raw=load.raw)
    if not ids:
        raise InputError("The prompt has no tokens. Give some text, --ids or --prompt-tokens.")
    for token in ids:
        if not 0 <= token < vocabulary:
            raise InputError(f"The token id {token} is out of range. This model takes 0 to {vocabulary - 1}.")
    return ids


def encode(tokenizer: Tokenizer, text: str, *, raw: bool) -> list[int]:
    if raw or not tokenizer.file.has("tokenizer.chat_template"):
        return tokenizer.encode(text)
    from llmtop.engine.model.chat import encode_chat  # jinja2 is slow to import

    return encode_chat(tokenizer, text)


def describe_prompt(load: Load) -> str:
    if load.ids is not None or load.prompt_tokens is not None:
        return f"({load.prompt_tokens or len(load.ids or ()):,} token ids)"
    return DEFAULT_PROMPT if load.prompt is None else load.prompt
