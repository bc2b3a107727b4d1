"""A model that llama.cpp has loaded, with the context in which it runs."""

import ctypes
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from llmtop.engine.common.errors import EngineError, InputError
from llmtop.engine.common.progress import Progress
from llmtop.engine.common.settings import Settings
from llmtop.engine.inference.backends.llamacpp.library import Library
from llmtop.engine.inference.backends.llamacpp.threadpools import ThreadPools
from llmtop.engine.inference.backends.llamacpp.tracer import Tracer
from llmtop.engine.kernels.arrays import Floats
from llmtop.engine.model.file import ModelFile

FLASH_ATTENTION = {None: -1, False: 0, True: 1}  # in llama_flash_attn_type, where -1 lets llama.cpp choose


class Context:
    """Owns llama.cpp's model, context, batch and threads. It runs tokens, and leaves their timing to its caller."""

    def __init__(
        self, library: Library, file: ModelFile, settings: Settings, tracer: Tracer | None, progress: Progress
    ) -> None:
        self.library = library
        self.api = library.api
        self.capacity = settings.context  # in tokens
        self.position = 0
        self.last_tokens = 0  # the number of tokens in the last pass
        self.model = self.load_model(file, settings.gpu_layers, progress)
        self.handle = self.make_context(settings, tracer)
        self.batch_size: int = min(settings.batch, self.api.llama_n_ubatch(self.handle))  # as llama.cpp took it
        self.pools = ThreadPools(library, self.handle)
        self.pools.attach(settings.threads)
        self.batch = self.api.llama_batch_init(self.batch_size, 0, 1)
        self.vocabulary = self.api.llama_vocab_n_tokens(self.api.llama_model_get_vocab(self.model))

    def load_model(self, file: ModelFile, gpu_layers: int, progress: Progress) -> Any:
        def report(share: float, _user: Any) -> bool:
            progress("Loading the model", int(100 * share), 100)
            return True

        options = self.library.default_model_params()
        options.n_gpu_layers = gpu_layers
        options.progress_callback = self.api.llama_progress_callback(report)
        return self.library.load_model(file, options, use_gpu=bool(gpu_layers))

    def make_context(self, settings: Settings, tracer: Tracer | None) -> Any:
        """Make llama.cpp's context, with the tracer's callbacks in it."""
        options = self.library.default_context_params()
        options.n_ctx = settings.context
        options.n_batch = settings.batch
        options.n_ubatch = settings.batch
        options.n_threads = options.n_threads_batch = settings.threads
        options.flash_attn_type = FLASH_ATTENTION[settings.flash_attention]
        options.type_k = options.type_v = GGMLQuantizationType[settings.cache_type.upper()]
        options.swa_full = False  # as llama-cli and llama-bench have it
        if tracer:
            options.cb_eval = ctypes.cast(tracer.evaluation_callback, self.api.ggml_backend_sched_eval_callback)
            options.cb_eval_user_data = tracer.state.ctypes.data
        if not (context := self.library.init_from_model(self.model, options)):
            raise InputError(f"llama.cpp refuses these settings: {self.library.first_error()}. Change them.")
        if tracer:
            self.library.set_abort_callback(context, tracer.abort_callback, tracer.state.ctypes.data)
        return context

    def decode(self, ids: list[int], outputs: int) -> Floats:
        """Run tokens as one batch. Give the logits of the last `outputs` of them, in llama.cpp's own memory."""
        if self.position + len(ids) > self.capacity:
            raise InputError(f"The context of {self.capacity:,} tokens is full. Raise it with -c.")
        batch = self.batch
        batch.n_tokens = len(ids)
        self.last_tokens = len(ids)
        for place, token in enumerate(ids):
            batch.token[place] = token
            batch.pos[place] = self.position + place
            batch.logits[place] = place >= len(ids) - outputs
            batch.n_seq_id[place] = 1
            batch.seq_id[place][0] = 0
        if code := self.api.llama_decode(self.handle, batch):
            raise EngineError(f"llama.cpp failed to decode ({code}): {self.library.first_error()}. Try other settings.")
        self.position += len(ids)
        address = ctypes.addressof(self.api.llama_get_logits(self.handle).contents)
        logits = (ctypes.c_float * (outputs * self.vocabulary)).from_address(address)
        return np.frombuffer(logits, np.float32).reshape(outputs, -1)

    def snapshot(self) -> object:
        """Give the position, which restores a KV cache, and a copy of any recurrent state or sliding windows."""
        flags = self.api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        forgets = self.api.llama_model_is_recurrent(self.model) or self.api.llama_model_is_hybrid(self.model)
        if not self.position or not (forgets or self.api.llama_model_n_swa(self.model)):
            return self.position, None
        saved = (ctypes.c_uint8 * self.api.llama_state_seq_get_size_ext(self.handle, 0, flags))()
        self.api.llama_state_seq_get_data_ext(self.handle, saved, len(saved), 0, flags)
        return self.position, saved

    def restore(self, snapshot: Any) -> None:
        self.position, saved = snapshot
        memory = self.api.llama_get_memory(self.handle)
        flags = self.api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        restored = saved is None or self.api.llama_state_seq_set_data_ext(self.handle, saved, len(saved), 0, flags)
        if not restored or not self.api.llama_memory_seq_rm(memory, 0, self.position, -1):
            raise EngineError("llama.cpp could not go back to the start of the run. Leave out --depth.")

    def clear(self) -> None:
        """Zero the cache too. Attention gives unused positions a weight of 0, and 0 times NaN is NaN."""
        self.position = 0
        self.api.llama_memory_clear(self.api.llama_get_memory(self.handle), True)

    def set_threads(self, threads: int) -> None:
        self.pools.attach(threads)
        self.api.llama_set_n_threads(self.handle, threads, threads)

    def close(self) -> None:
        self.api.llama_batch_free(self.batch)
        self.api.llama_free(self.handle)
        self.pools.close()
        self.api.llama_model_free(self.model)
