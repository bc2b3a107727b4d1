"""Servers that speak OpenAI's API and tell nothing of their work. llmtop sees their processes and their connections.

None that is known by its command is ever asked anything: llama_cpp.server cuts a running answer short when another
request comes, even one for /v1/models.
"""

from llmtop.engine.adapters.adapter import Adapter, Remedy, names

PUBLIC_FLAGS = names("--model --host --port --listen --dtype --device --n_ctx --contextsize")
ANOTHER_SERVER = Remedy(
    "It serves one request at a time. Use a server that batches them, such as llama-server -np {slots} -kvu.",
    price="Each request's tokens come slower.",
)


def adapter_for(name: str, started_as: str, port: int) -> Adapter:
    word = name.lower()
    return Adapter(name, name, word, started_as, ports=(port,), api="openai", public_flags=PUBLIC_FLAGS)


LLAMA_CPP_PYTHON = adapter_for("llama_cpp.server", r"llama_cpp\.server .*", 8000)._replace(
    serial_unless=(),
    probe_command="python -m llama_cpp.server ...",
    remedies={
        "slots": ANOTHER_SERVER,
        "threads": Remedy(
            "Start it with --n_threads {threads} --n_threads_batch {threads}.",
            {"--n_threads": "{threads}", "--n_threads_batch": "{threads}"},
        ),
    },
)
TRANSFORMERS = adapter_for("transformers", r"transformers serve", 8000)._replace(
    serial_unless=("--continuous-batching", "--continuous_batching"),
    remedies={
        "slots": Remedy(
            "Start it with --continuous-batching.",
            {"--continuous-batching": ""},
            "It sets memory aside for a KV cache, and each request's tokens come slower.",
        )
    },
)
MLX = adapter_for("mlx_lm.server", r"mlx_lm\.server .*|mlx_lm server", 8080)
# It has llama.cpp inside, in a library of its own whose ggml the probe cannot reach.
KOBOLDCPP = adapter_for("KoboldCpp", r"koboldcpp[\w.-]* .*", 5001)._replace(
    serial_unless=("--parallelrequests", "--config"),
    remedies={
        "slots": Remedy(
            "Start it with --parallelrequests {slots}, which builds from before 2026 lack.",
            {"--parallelrequests": "{slots}"},
            "Each request's tokens come slower.",
        )
    },
)
# These two start a process for each model: llama-swap any server, and LM Studio a llama-server or a worker of its own.
LLAMA_SWAP = adapter_for("llama-swap", r"llama-swap[\w.-]* .*", 8080)._replace(
    starts_servers=True,
    probe_command="llama-swap ...",
    remedies={
        "reloads": Remedy(
            "In llama-swap's configuration, raise ttl, and let models that fit together stay loaded together.",
            price="They take their memory all the time.",
        )
    },
)
LM_STUDIO = adapter_for("LM Studio", r"(lm[ -]studio|llmster) (?!--type=).*", 1234)._replace(starts_servers=True)
ANY_OTHER = adapter_for("OpenAI-style server", r"(?!)", 8000)  # It is told by its answer, and never by its command.

ADAPTERS = (LLAMA_CPP_PYTHON, TRANSFORMERS, MLX, KOBOLDCPP, LLAMA_SWAP, LM_STUDIO, ANY_OTHER)
