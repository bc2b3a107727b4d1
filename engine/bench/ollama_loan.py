"""Borrows a model that another client has loaded into Ollama, and hands it back as it was.

Ollama loads a model again if a request's options differ from those that it was loaded with, and then forgets its
`keep_alive`. A request with the same options and no `keep_alive` changes neither.
"""

import math
from datetime import UTC, datetime, timedelta

from llmtop.engine.bench.ollama_api import LoadedModel, OllamaApi, named, whole_parameters
from llmtop.engine.common.errors import EngineError

SMALLEST_DEFAULT_CONTEXT = 4096  # Ollama's default is larger with much GPU memory.
FOR_EVER = timedelta(days=100 * 365)  # Ollama shows a `keep_alive` of -1 as 292 years.


class Loan:
    """The model that a benchmark uses, and all models that Ollama held before it."""

    def __init__(self, api: OllamaApi, model: str) -> None:
        self.api = api
        self.all_found = api.loaded_models()
        self.found = named(self.all_found, model)
        self.options = self.options_that_keep(self.found)

    def options_that_keep(self, model: LoadedModel) -> dict[str, int]:
        """Give the options with which a request leaves a model loaded. Ollama tells only its context."""
        context = model.context_length
        if not context:
            return {}
        shown = self.api.call("show", {"model": model.name}).answer
        in_modelfile = whole_parameters(shown.parameters).get("num_ctx")
        # Ollama shows a context after it has cut it to the model's own, but compares the uncut one with a request's.
        is_cut_default = context == shown.trained_context < (in_modelfile or SMALLEST_DEFAULT_CONTEXT)
        return {} if context == in_modelfile or is_cut_default else {"num_ctx": context}

    def is_disturbed(self, model: LoadedModel, expiry: datetime) -> bool:
        """Tell whether a model has been unloaded, or the borrowed one loaded again. Clients may change others."""
        now = self.api.loaded_model(model.name)
        if now.expires_at is None:
            return True
        return model is self.found and (now.expires_at < expiry or now.context_length != model.context_length)

    def restore(self, model: LoadedModel, expiry: datetime) -> None:
        """Load a model with the context that it had, for the time that it had left."""
        left = expiry - datetime.now(UTC)
        keep_alive = -1 if left > FOR_EVER else max(1, math.ceil(left.total_seconds()))
        options = self.options_that_keep(model)
        self.api.call("generate", {"model": model.name, "options": options, "keep_alive": keep_alive})

    def hand_back(self, *, was_given_options: bool = False) -> list[str]:
        """Restore each model that the benchmark has disturbed, and give the warnings about that.

        That happens if the user gave options, if a client had set one that Ollama does not tell, or if Ollama had to
        make room for the borrowed model.
        """
        warnings = []
        for model in self.all_found:
            expiry = model.expires_at
            if expiry is None or expiry <= datetime.now(UTC):
                continue
            self.api.renew_deadline()
            try:
                if (was_given_options and model is self.found) or self.is_disturbed(model, expiry):
                    self.restore(model, expiry)
                    warnings.append(f"Ollama had to load {model.name} again. Its context and expiry are restored.")
            except EngineError as error:
                warnings.append(f"Ollama's {model.name} may not be loaded as it was before. {error}")
        return warnings
