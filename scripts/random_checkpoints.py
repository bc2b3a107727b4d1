"""Writes tiny seeded Hugging Face checkpoints without torch, in each variant that llmtop converts."""

import json
from pathlib import Path
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, ...]]

WIDTH = 64
HIDDEN = 96
HEADS = 4
KV_HEADS = 2
VOCABULARY = 320
IDS = [3 + 37 * position % 311 for position in range(40)]  # a prompt that is spread over the vocabulary
COMMON = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TIED = {"tie_word_embeddings": True}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = {"model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8} | TIED
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 0.5}
HYBRID = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": HIDDEN,
    "intermediate_size": 32,
}
LFM2 = {"model_type": "lfm2", "num_hidden_layers": 3, "block_multiple_of": 32, "intermediate_size": 140}


def longrope(pairs: int, original: int) -> dict[str, Any]:
    """Give the settings of LongRoPE, whose long factors apply to a context beyond `original`."""
    factors = {
        "short_factor": [1 + pair / 10 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }
    return {"rope_scaling": {"type": "longrope"} | factors, "original_max_position_embeddings": original}


VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"model_type": "mistral", "head_dim": 32, "rms_norm_eps": 0.01},
    "qwen2": {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 8, "use_sliding_window": False},
    "qwen2 tied yarn": {"model_type": "qwen2"} | TIED | YARN,
    "qwen3 yarn": {"model_type": "qwen3", "head_dim": 32} | YARN,
    "qwen3 tied linear": {"model_type": "qwen3", "head_dim": 32} | TIED | LINEAR,
    "gemma3": GEMMA | {"num_hidden_layers": 7},
    "gemma3 untied capped": GEMMA
    | {"tie_word_embeddings": False, "final_logit_softcapping": 3.0, "rope_local_base_freq": 500.0}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3 vision linear": GEMMA | LINEAR | {"model_type": "gemma3", "sliding_window_pattern": 2},
    "phi3": {"model_type": "phi3", "sliding_window": 2047},
    "phi3 long factors": {"model_type": "phi3"} | longrope(pairs=8, original=32),
    "phi3 tied partial short factors": {"model_type": "phi3", "partial_rotary_factor": 0.75} | TIED | longrope(6, 512),
    "granite biases": {"model_type": "granite", "attention_bias": True} | GRANITE,
    "granite hybrid tied": HYBRID | TIED | {"position_embedding_type": "rope", "rope_theta": 1e7},
    "granite hybrid without rope": HYBRID | {"position_embedding_type": "nope"},
    "lfm2 tied": LFM2 | TIED | {"full_attn_idxs": [1]},
    "lfm2 four taps": LFM2 | {"layer_types": ["conv", "conv", "full_attention"], "conv_L_cache": 4, "norm_eps": 0.01},
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}


def attention_shapes(config: dict[str, Any]) -> Shapes:
    """Give the tensors of one layer's attention, as the family names them."""
    family = config["model_type"]
    size = config.get("head_dim", WIDTH // HEADS)
    rows = {"q_proj": HEADS * size, "k_proj": KV_HEADS * size, "v_proj": KV_HEADS * size}
    if family == "phi3":
        rows = {"qkv_proj": sum(rows.values())}
    shapes: Shapes = {f"{name}.weight": (count, WIDTH) for name, count in rows.items()}
    shapes["out_proj.weight" if family == "lfm2" else "o_proj.weight"] = (WIDTH, HEADS * size)
    if family == "qwen2" or config.get("attention_bias"):
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if config.get("attention_bias"):
        shapes["o_proj.bias"] = (WIDTH,)
    if family in ("qwen3", "gemma3", "gemma3_text"):
        shapes |= {"q_norm.weight": (size,), "k_norm.weight": (size,)}
    if family == "lfm2":
        shapes |= {"q_layernorm.weight": (size,), "k_layernorm.weight": (size,)}
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def mlp_shapes(family: str) -> Shapes:
    """Give the tensors of one layer's MLP. Some families fuse gate and up."""
    up = (HIDDEN, WIDTH)
    fused = (2 * HIDDEN, WIDTH)
    down = (WIDTH, HIDDEN)
    match family:
        case "phi3":
            return {"mlp.gate_up_proj.weight": fused, "mlp.down_proj.weight": down}
        case "granitemoehybrid":
            return {"shared_mlp.input_linear.weight": fused, "shared_mlp.output_linear.weight": down}
        case "lfm2":
            return {"feed_forward.w1.weight": up, "feed_forward.w3.weight": up, "feed_forward.w2.weight": down}
    return {"mlp.gate_proj.weight": up, "mlp.up_proj.weight": up, "mlp.down_proj.weight": down}


def layer_shapes(config: dict[str, Any], layer: int) -> Shapes:
    """Give all tensors of one layer. Some of LFM2's have a convolution in place of attention."""
    family = config["model_type"]
    mixer = attention_shapes(config)
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family.startswith("gemma3"):
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if family == "lfm2":
        norms = ["operator_norm", "ffn_norm"]
        attending = config.get("full_attn_idxs") or [config["layer_types"].index("full_attention")]
        if layer not in attending:
            mixer = {
                "conv.in_proj.weight": (3 * WIDTH, WIDTH),
                "conv.conv.weight": (WIDTH, 1, config.get("conv_L_cache", 3)),
                "conv.out_proj.weight": (WIDTH, WIDTH),
            }
    return mixer | mlp_shapes(family) | {f"{name}.weight": (WIDTH,) for name in norms}


def model_shapes(config: dict[str, Any]) -> Shapes:
    """Give all tensors of a model. Gemma 3 with vision nests them, beside one that llmtop must leave out."""
    last_norm = "embedding_norm" if config["model_type"] == "lfm2" else "norm"
    shapes: Shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), f"model.{last_norm}.weight": (WIDTH,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes(config, layer).items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    if config["model_type"] == "gemma3":
        shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}
        shapes["multi_modal_projector.mm_input_projection_weight"] = (VISION["hidden_size"], WIDTH)
    return shapes


def write_safetensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """Write float32 tensors: the length of a JSON index as 8 bytes, the index, then the data."""
    ends = np.cumsum([0, *(values.nbytes for values in tensors.values())]).tolist()
    index = {
        name: {"dtype": "F32", "shape": values.shape, "data_offsets": ends[number : number + 2]}
        for number, (name, values) in enumerate(tensors.items())
    }
    text = json.dumps(index).encode()
    data = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_checkpoint(folder: Path, variant: dict[str, Any]) -> Path:
    """Write the config.json and the weights of one of `VARIANTS`, and give their folder."""
    config: dict[str, Any] = COMMON | variant
    random = np.random.RandomState(0)  # its stream stays the same in every version of numpy
    norm_centre = 0 if config["model_type"].startswith("gemma3") else 1
    tensors = {}
    for name, shape in model_shapes(config).items():
        noise = random.standard_normal(shape)
        values = norm_centre + 0.3 * noise if name.endswith("norm.weight") else noise / shape[-1] ** 0.5
        tensors[name] = values.astype(np.float32)
    if config["model_type"] == "gemma3":
        text_config = config | {"model_type": "gemma3_text"}
        config = {"model_type": "gemma3", "text_config": text_config, "vision_config": VISION, "mm_tokens_per_image": 4}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder
