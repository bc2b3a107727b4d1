"""Which values of a program's flags and variables may be written down. Any other may be a secret, and is masked.

Only flags that take a value are listed, so a stray word after a switch is masked too. A flag whose values are always
small numbers needs no entry.
"""

import re

from llmtop.engine.common.redaction import MASK, redacted


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LLAMA_CPP = names("""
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
# It takes lists of numbers. In llama.cpp's other programs, -p and -r are prompts.
LLAMA_BENCH = LLAMA_CPP | names("""
    -p --n-prompt --n-gen -pg -d --n-depth -r --repetitions -o --output -oe --output-err --poll --cpu-strict
    -ncmoe --n-cpu-moe -mg --main-gpu -nkvo -mmp -nopo
""")
# Its runners take llama.cpp's flags.
OLLAMA = LLAMA_CPP | names("""
    --kv-cache-type OLLAMA_HOST OLLAMA_MODELS OLLAMA_CONTEXT_LENGTH OLLAMA_KEEP_ALIVE OLLAMA_KV_CACHE_TYPE
    OLLAMA_LLM_LIBRARY OLLAMA_LIBRARY_PATH OLLAMA_GPU_OVERHEAD OLLAMA_LOAD_TIMEOUT
""")
VLLM = names("""
    --model --served-model-name --tokenizer --host --port --dtype --kv-cache-dtype -q --quantization --load-format
    --max-model-len --max-num-batched-tokens --kv-cache-memory-bytes --device --attention-backend
    --distributed-executor-backend --scheduling-policy --tool-call-parser --reasoning-parser
""")
SGLANG = names("""
    --model --model-path --served-model-name --tokenizer-path --host --port --dtype --kv-cache-dtype --quantization
    --load-format --context-length --max-total-tokens --max-prefill-tokens --device --attention-backend
    --sampling-backend --schedule-policy --speculative-algorithm --speculative-draft-model-path --tool-call-parser
    --reasoning-parser
""")
# The first of these words that a program's name holds decides.
BY_PROGRAM = {"ollama": OLLAMA, "llama-bench": LLAMA_BENCH, "llama": LLAMA_CPP, "vllm": VLLM, "sglang": SGLANG}
OF_ANY_PROGRAM = frozenset[str]().union(*BY_PROGRAM.values())

FLAG = re.compile(r"(--[a-z][a-z0-9_.-]{0,60}|-[A-Za-z][a-z0-9-]{0,6})(=.*)?", re.DOTALL)
VARIABLE = re.compile(r"[A-Z][A-Z0-9_]*")
# No secret fits into a small number, or into a word that turns something on or off.
SMALL_VALUE = re.compile(r"-?[0-9]{1,5}(\.[0-9]{1,5})?|on|off|auto|true|false|", re.IGNORECASE)
# These hold a secret or somebody's text, so even a small number is masked.
PRIVATE_NAME = re.compile(
    r"(key|token|password|secret|auth|pin|prompt|prefix|suffix|grammar|schema|kwargs|message|config)$|^-(p|r|j|sys|hft)$",
    re.IGNORECASE,
)
SWITCHES = re.compile(r"--(no-.*|cache-prompt|verbose-prompt|display-prompt|log-prefix)")  # They only look private.
BUILT_IN_TEMPLATE = re.compile(r"[a-z][a-z0-9_.-]{0,23}")  # Any other value of --chat-template is a template's text.


def public_flags_of(program: str) -> frozenset[str]:
    """Give the flags and variables whose values are public in the program of this name."""
    return next((public for word, public in BY_PROGRAM.items() if word in program), frozenset())


def is_private(name: str) -> bool:
    """Tell whether a flag or a variable is known to hold a secret or somebody's text."""
    return PRIVATE_NAME.search(name) is not None and not SWITCHES.fullmatch(name)


def is_public(name: str, value: str, public: frozenset[str]) -> bool:
    """Tell whether this value of a flag or a variable may be written down."""
    if name in public or not value:
        return True
    if name == "--chat-template":
        return BUILT_IN_TEMPLATE.fullmatch(value) is not None
    return SMALL_VALUE.fullmatch(value) is not None and not is_private(name)


def public_value(name: str, value: str, public: frozenset[str]) -> str:
    """Give a value as it may be written down."""
    return redacted(value) if is_public(name, value, public) else MASK


def without_private_values(flags: dict[str, str]) -> dict[str, str]:
    """Mask the flags of a recording, whose writer may have kept secrets. It does not say whose flags they are."""
    return {
        name: value if is_public(name, value, OF_ANY_PROGRAM) else MASK
        for name, value in flags.items()
        if FLAG.fullmatch(name) or VARIABLE.fullmatch(name)
    }
