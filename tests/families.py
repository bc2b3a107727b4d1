"""A random model for each architecture, and for each variant that other loaders got wrong."""

from scripts.random_models import Spec

YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.scaling.original_context_length": 64}
WINDOW = {".attention.sliding_window": 9}
QKV = ("attn_q", "attn_k", "attn_v")
LONGROPE = {"rope_factors_long.weight": (6,), "rope_factors_short.weight": (6,)}
PHI = {".rope.dimension_count": 12, ".rope.scaling.attn_factor": 1.19, **WINDOW}
GEMMA4 = {
    **WINDOW,
    **{".attention.key_length_swa": 16, ".attention.value_length_swa": 16, ".rope.dimension_count_swa": 16},
    **{".attention.sliding_window_pattern": [True, False, True, False], ".embedding_length_per_layer_input": 0},
    **{".rope.freq_base_swa": 300.0, ".final_logit_softcapping": 3.0},
}
PER_LAYER = {
    "per_layer_token_embd.weight": (320, 128),
    "per_layer_model_proj.weight": (128, 64),
    "per_layer_proj_norm.weight": (32,),
}
FREQUENCIES = {"rope_freqs.weight": (16,)}
NEXTN = {"blk.4.nextn.eh_proj.weight": (64, 128), "blk.4.nextn.enorm.weight": (64,), "blk.4.nextn.hnorm.weight": (64,)}

FAMILIES = {
    "llama": Spec(),
    "llama tied, aligned to 128": Spec(tied=True, keys={"general.alignment": 128}),
    "llama with biases": Spec(biases=(*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")),
    "llama with default head size": Spec(
        head_size=16, keys={".attention.key_length": None, ".attention.value_length": None}
    ),
    "llama with arrays of heads": Spec(keys={".attention.head_count": [4, 4], ".attention.head_count_kv": [2, 2]}),
    "llama 3 rope factors": Spec(extra=FREQUENCIES),
    "llama linear": Spec(keys={".rope.scaling.type": "linear", ".rope.scaling.factor": 4.0}),
    "llama yarn": Spec(keys=YARN),
    "mistral": Spec(keys=WINDOW),
    "mixtral": Spec(experts=4),
    "mistral3": Spec(
        "mistral3",
        keys=YARN
        | {".rope.scaling.original_context_length": 16, ".attention.temperature_scale": 0.3}
        | {".rope.scaling.yarn_log_multiplier": 0.7, ".rope.scaling.yarn_beta_fast": 2.0},
    ),
    "qwen2": Spec("qwen2", head_size=16, biases=QKV),
    "qwen3": Spec("qwen3", tied=True),
    "qwen3 yarn": Spec("qwen3", keys=YARN),
    "qwen3moe": Spec("qwen3moe", experts=8, used=3),
    "qwen35": Spec("qwen35", layers=4),
    "qwen35 with a drafting block": Spec("qwen35", layers=5, keys={".nextn_predict_layers": 1}, extra=NEXTN),
    "qwen35moe": Spec("qwen35moe", layers=4, experts=6),
    "qwen35moe fused": Spec("qwen35moe", layers=4, experts=6, fused=True),
    "gemma3": Spec(
        "gemma3", layers=7, tied=True, keys=WINDOW | {".rope.scaling.type": "linear", ".rope.scaling.factor": 8.0}
    ),
    "gemma3 27B's scale": Spec("gemma3", layers=62, width=32, hidden=32, tied=True, keys=WINDOW),
    "gemma4": Spec("gemma4", layers=4, tied=True, keys=GEMMA4, extra=FREQUENCIES),
    "gemma4 with shared caches and layer embeddings": Spec(
        "gemma4",
        layers=4,
        keys=GEMMA4 | {".attention.shared_kv_layers": 2, ".embedding_length_per_layer_input": 32},
        extra=FREQUENCIES | PER_LAYER,
    ),
    "gemma4 with a fused QKV and shared caches": Spec(
        "gemma4", layers=4, fused=True, keys=GEMMA4 | {".attention.shared_kv_layers": 2}, extra=FREQUENCIES
    ),
    "gemma4 with experts": Spec("gemma4", layers=4, experts=4, fused=True, keys=GEMMA4, extra=FREQUENCIES),
    "phi3 short": Spec(
        "phi3", head_size=16, fused=True, keys=PHI | {".rope.scaling.original_context_length": 4096}, extra=LONGROPE
    ),
    "phi3 long": Spec(
        "phi3", head_size=16, fused=True, keys=PHI | {".rope.scaling.original_context_length": 32}, extra=LONGROPE
    ),
    "granite": Spec(
        "granite", keys={".logit_scale": 0.5, ".residual_scale": 0.3, ".embedding_scale": 12.0, ".attention.scale": 0.1}
    ),
    "lfm2": Spec("lfm2", layers=4, head_size=16, tied=True),
    "gpt-oss": Spec(
        "gpt-oss",
        experts=4,
        keys=YARN | WINDOW,
        biases=(*QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
    ),
}
