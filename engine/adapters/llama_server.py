"""llama.cpp's server. Its other programs take the same flags."""

from llmtop.engine.adapters.adapter import Adapter, MetricNames, Remedy, names

PUBLIC_FLAGS = names("""
    -m --model -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo -a --alias -mm --mmproj --lora --lora-scaled
    --control-vector --chat-template-file --models-dir --models-preset --slot-save-path --media-path --host --port --rpc
    -t --threads -tb --threads-batch -C --cpu-mask -Cb --cpu-mask-batch -Cr --cpu-range -Crb --cpu-range-batch --numa
    -c --ctx-size -n --predict --n-predict -b --batch-size -ub --ubatch-size -np --parallel -cram --cache-ram
    -fa --flash-attn -ctk --cache-type-k -ctv --cache-type-v -lm --load-mode -lzm --lazy-mode
    -dev --device -ngl --gpu-layers --n-gpu-layers -sm --split-mode -ts --tensor-split -ot --override-tensor
    -fit --fit -fitt --fit-target -fitc --fit-ctx --rope-scaling --rope-freq-base --yarn-orig-ctx
    -s --seed --samplers --sampler-seq --sampling-seq --pooling --reasoning-format --reasoning-effort
    -md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf --spec-type
    -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v
    -devd --device-draft --spec-draft-device -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl
    -otd --override-tensor-draft --spec-draft-override-tensor -cd --ctx-size-draft
    LLAMA_ARG_MODEL LLAMA_ARG_HF_REPO LLAMA_ARG_HF_FILE LLAMA_ARG_ALIAS LLAMA_ARG_MMPROJ LLAMA_ARG_MODELS_DIR
    LLAMA_ARG_HOST LLAMA_ARG_RPC LLAMA_ARG_NUMA LLAMA_ARG_CTX_SIZE LLAMA_ARG_CACHE_RAM LLAMA_ARG_LOAD_MODE
    LLAMA_ARG_CACHE_TYPE_K LLAMA_ARG_CACHE_TYPE_V LLAMA_ARG_DEVICE LLAMA_ARG_N_GPU_LAYERS LLAMA_ARG_SPLIT_MODE
    LLAMA_ARG_TENSOR_SPLIT LLAMA_ARG_OVERRIDE_TENSOR LLAMA_ARG_FIT_TARGET LLAMA_ARG_FIT_CTX LLAMA_ARG_POOLING
    LLAMA_ARG_ROPE_SCALING_TYPE LLAMA_ARG_ROPE_FREQ_BASE LLAMA_ARG_MODEL_DRAFT LLAMA_ARG_SPEC_DRAFT_MODEL
    LLAMA_ARG_SPEC_DRAFT_HF_REPO LLAMA_ARG_SPEC_TYPE
""")
# llama-bench takes lists of numbers. In llama.cpp's other programs, -p and -r are prompts.
BENCH_FLAGS = PUBLIC_FLAGS | names("""
    -p --n-prompt --n-gen -pg -d --n-depth -r --repetitions -o --output -oe --output-err --poll --cpu-strict
    -ncmoe --n-cpu-moe -mg --main-gpu -nkvo -mmp -nopo
""")
CACHE_RAM = ("-cram", "--cache-ram", "LLAMA_ARG_CACHE_RAM")  # its spellings
GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers", "LLAMA_ARG_N_GPU_LAYERS")
METRICS = MetricNames(
    prefix="llamacpp:",
    counters={
        "prompt_tokens": ("prompt_tokens_total",),
        "cached_tokens": ("prompt_tokens_cached_total",),
        "generated_tokens": ("tokens_predicted_total",),
        "drafted_tokens": ("spec_decode_num_draft_tokens_total",),
        "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
        "drafts": ("spec_decode_num_drafts_total",),
        "prompt_ns": ("prompt_seconds_total",),
        "generation_ns": ("tokens_predicted_seconds_total",),
    },
    running=("requests_processing",),
    queued=("requests_deferred",),
)
REMEDIES = {
    "threads": Remedy("Start it with -t {threads} -tb {threads}.", {"-t": "{threads}", "-tb": "{threads}"}),
    "paging": Remedy(
        "Free some memory, or use a smaller quantization, a smaller -c{cache}.",
        price="Worse answers, or a shorter context.",
    ),
    "numa": Remedy(
        "Drop the page cache and start it with --numa distribute, or run it under numactl --cpunodebind=0 --membind=0.",
        {"--numa": "distribute"},
    ),
    "build": Remedy("Use an official release, or build it on this machine with -DGGML_NATIVE=ON."),
    "slots": Remedy(
        "Start it with -np {slots} -kvu.",
        {"-np": "{slots}", "-kvu": ""},
        "Each request's tokens come slower. They share the context, and fail if together they outgrow it.",
    ),
    "slots_and_context": Remedy(
        "Start it with -np {slots} -kvu -c {context}, which holds the longest requests together.",
        {"-np": "{slots}", "-kvu": "", "-c": "{context}"},
        "The KV cache grows with -c, and each request's tokens come slower.",
    ),
    "divided_slots": Remedy(
        "Start it with -np {slots} -c {context}.",
        {"-np": "{slots}", "-c": "{context}"},
        "The KV cache grows with -c, and each request's tokens come slower.",
    ),
    "batch": Remedy(
        "Start it with -b {batch}, so that tokens come between the parts of a prompt.",
        {"-b": "{batch}"},
        "A long prompt takes a little longer.",
    ),
    "drafts": Remedy("Start it without {source}, or with a smaller {flag}."),
    "reloads": Remedy("Raise --models-max, if the models fit together.", price="They take their memory all the time."),
    "context": Remedy(
        "Start it with -c {context}, or with fewer slots.", {"-c": "{context}"}, "The KV cache grows with -c."
    ),
    "kept_conversations": Remedy(
        "To limit that, start it with --cache-ram {mib}.",
        {"--cache-ram": "{mib}"},
        "Conversations that no longer fit are read again.",
    ),
    "edited": Remedy(
        "In the client, trim the history rarely and in large steps. Or start it with --cache-reuse 64.",
        {"--cache-reuse": "64"},
        "Reused tokens were computed beside the dropped ones, so answers change a little.",
    ),
    "evicted": Remedy(
        "Start it with --cache-ram {mib}, or with a slot for each conversation.",
        {"--cache-ram": "{mib}"},
        "Idle conversations take up to that many MiB.",
    ),
    "no_rollback": Remedy(
        "Start it with {checkpoints} 32 -ub 128. A checkpoint lies one -ub before each prompt's end.",
        {"{checkpoints}": "32", "-ub": "128"},
        "Each checkpoint takes a copy of the model's state, and a GPU reads prompts more slowly.",
    ),
    "nearer_checkpoint": Remedy(
        "Have the client only add to the prompt's end. Or start it with -ub 128, which puts a checkpoint nearer to it.",
        {"-ub": "128"},
        "A GPU reads prompts more slowly.",
    ),
    "whole_windows": Remedy(
        "Start it with --swa-full.", {"--swa-full": ""}, "Its windowed layers take a KV cache of the whole context."
    ),
}

ADAPTER = Adapter(
    name="llama-server",
    engine="llama.cpp",
    word="llama",
    started_as=r"(llama-server|llamafile).*|llama server?",
    ports=(9931, 8080),
    api="slots",
    public_flags=PUBLIC_FLAGS,
    variable_prefixes=("LLAMA_ARG_",),
    metrics=METRICS,
    metrics_flag="--metrics",
    owner="llamacpp",
    probe_command="llama-server ...",
    remedies=REMEDIES,
)
