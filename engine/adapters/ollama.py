"""Ollama, which starts a runner for each model."""

from llmtop.engine.adapters import llama_server
from llmtop.engine.adapters.adapter import Adapter, Remedy, names

# Its runners take llama.cpp's flags.
PUBLIC_FLAGS = llama_server.PUBLIC_FLAGS | names("""
    --kv-cache-type OLLAMA_HOST OLLAMA_MODELS OLLAMA_CONTEXT_LENGTH OLLAMA_KEEP_ALIVE OLLAMA_KV_CACHE_TYPE
    OLLAMA_LLM_LIBRARY OLLAMA_LIBRARY_PATH OLLAMA_GPU_OVERHEAD OLLAMA_LOAD_TIMEOUT
""")
# as of Ollama 0.33, in its server/sched.go
SERIAL_ARCHITECTURES = names("""
    mllama qwen3vl qwen3vlmoe qwen35 qwen35moe qwen3next lfm2 lfm2moe nemotron_h nemotron_h_moe nemotron_h_omni
""")
MLX_FLAG = "--mlx-engine"  # of a runner that has neither ggml nor /slots, and whose --model is a name
REMEDIES = {
    "threads": Remedy("Set PARAMETER num_thread {threads} in the Modelfile.", {"num_thread": "{threads}"}),
    "paging": Remedy(
        "Free some memory, or use a smaller quantization, a smaller num_ctx or OLLAMA_MAX_LOADED_MODELS=1.",
        price="Worse answers, or a shorter context.",
    ),
    "build": Remedy("Use Ollama's official release, which has a library for each kind of processor."),
    "slots": Remedy(
        "Set OLLAMA_NUM_PARALLEL={slots}.", {"OLLAMA_NUM_PARALLEL": "{slots}"}, "It multiplies the KV cache."
    ),
    "serial_model": Remedy(
        "Ollama gives a {architecture} model one slot, whatever is set. Serve it with llama-server -np {slots} -kvu.",
        price="Each request's tokens come slower.",
    ),
    "batch": Remedy(
        "Set PARAMETER num_batch {batch} in the Modelfile.",
        {"num_batch": "{batch}"},
        "A long prompt takes a little longer.",
    ),
    "drafts": Remedy("Use the model without its draft."),
    "reloads": Remedy(
        "Raise OLLAMA_KEEP_ALIVE, and OLLAMA_MAX_LOADED_MODELS if several models take turns.",
        {"OLLAMA_KEEP_ALIVE": "1h"},
        "The models take their memory for longer.",
    ),
    "options": Remedy(
        "Have all clients send the same options, or none. Set OLLAMA_CONTEXT_LENGTH in place of num_ctx."
    ),
    "edited": Remedy(
        "Raise OLLAMA_CONTEXT_LENGTH, since Ollama drops old messages to fit. In the client, trim rarely.",
        price="A larger KV cache.",
    ),
    "unknown_miss": Remedy(
        "Keep the start of each prompt the same, and the context large enough that Ollama drops no message."
    ),
}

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
    is_often_a_service=True,
    serial_architectures=SERIAL_ARCHITECTURES,
    remedies=REMEDIES,
)
