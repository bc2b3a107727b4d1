"""Threads that last from one token to the next, as in llama-server and llama-bench.

Without a pool, ggml makes one for each graph, and for each node of a traced step. A build without OpenMP, as on macOS,
then starts and joins its threads every time.
"""

import ctypes

from llmtop.engine.common.errors import EngineError
from llmtop.engine.inference.backends.llamacpp.library import Library

CPU_KIND = 0  # in ggml_backend_dev_type
PARAMS_WORDS = 512  # `ggml_threadpool_params` takes 66 words. Only ggml reads and writes it, so its layout may change.
NEW_POOL = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
FREE_POOL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class ThreadPools:
    """The pools of one context. A pool that was replaced is kept, because ggml pauses it during the next step."""

    def __init__(self, library: Library, context: int) -> None:
        self.library = library
        self.context = context
        self.by_threads: dict[int, int] = {}

        # The processor's backend can be a plug-in, whose functions only the registry knows.
        ggml = library.ggml
        registry = ggml["ggml_backend_dev_backend_reg"](ggml["ggml_backend_dev_by_type"](CPU_KIND))
        self.new_pool = NEW_POOL(ggml["ggml_backend_reg_get_proc_address"](registry, b"ggml_threadpool_new"))
        self.free_pool = FREE_POOL(ggml["ggml_backend_reg_get_proc_address"](registry, b"ggml_threadpool_free"))

    def attach(self, threads: int) -> None:
        """Run the following steps, of one token or of many, on a pool of this size."""
        if threads not in self.by_threads:
            self.by_threads[threads] = self.start(threads)
        pool = self.by_threads[threads]
        self.library.attach_threadpool(self.context, pool, pool)

    def start(self, threads: int) -> int:
        params = (ctypes.c_uint64 * PARAMS_WORDS)()
        self.library.ggml["ggml_threadpool_params_init"](params, threads)
        pool: int | None = self.new_pool(params)
        if not pool:
            raise EngineError(f"llama.cpp could not start {threads} threads. Use fewer, with -t.")
        return pool

    def close(self) -> None:
        """Stop all threads. The context must have been freed."""
        for pool in self.by_threads.values():
            self.free_pool(pool)
        self.by_threads.clear()
