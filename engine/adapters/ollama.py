"""Ollama, which starts a runner for each model."""

from llmtop.engine.adapters import llama_server
from llmtop.engine.adapters.adapter import Adapter, names

# Its runners take llama.cpp's flags.
PUBLIC_FLAGS = llama_server.PUBLIC_FLAGS | names("""
    --kv-cache-type OLLAMA_HOST OLLAMA_MODELS OLLAMA_CONTEXT_LENGTH OLLAMA_KEEP_ALIVE OLLAMA_KV_CACHE_TYPE
    OLLAMA_LLM_LIBRARY OLLAMA_LIBRARY_PATH OLLAMA_GPU_OVERHEAD OLLAMA_LOAD_TIMEOUT
""")

ADAPTER = Adapter(
    name="Ollama",
    engine="Ollama",
    word="ollama",
    started_as=r"ollama (serve|start)",
    ports=(11434,),
    api="ollama",
    public_flags=PUBLIC_FLAGS,
    variable_prefixes=("LLAMA_ARG_", "OLLAMA_"),
    probe_command="ollama serve",
)
