"""vLLM, which is seen through its metrics."""

from llmtop.engine.adapters.adapter import Adapter, MetricNames, Remedy, names

PUBLIC_FLAGS = names("""
    --model --served-model-name --tokenizer --host --port --dtype --kv-cache-dtype -q --quantization --load-format
    --max-model-len --max-num-batched-tokens --kv-cache-memory-bytes --device --attention-backend
    --distributed-executor-backend --scheduling-policy --tool-call-parser --reasoning-parser
""")
METRICS = MetricNames(
    prefix="vllm:",
    counters={
        "requests": ("time_to_first_token_seconds_count",),
        "prompt_tokens": ("prompt_tokens_total",),
        "cached_tokens": ("prompt_tokens_cached_total", "prefix_cache_hits_total"),
        "generated_tokens": ("generation_tokens_total",),
        "drafted_tokens": ("spec_decode_num_draft_tokens_total",),
        "accepted_tokens": ("spec_decode_num_accepted_tokens_total",),
        "drafts": ("spec_decode_num_drafts_total",),
        "preemptions": ("num_preemptions_total",),
        "prompt_ns": ("request_prefill_time_seconds_sum",),
        "timed_prompt_tokens": ("request_prefill_kv_computed_tokens_sum",),
        "generation_ns": ("inter_token_latency_seconds_sum", "time_per_output_token_seconds_sum"),
        "first_token_ns": ("time_to_first_token_seconds_sum",),
        "queue_ns": ("request_queue_time_seconds_sum",),
        "read_prompts": ("time_to_first_token_seconds_count",),
        "read_tokens": ("prompt_tokens_by_source_total/local_compute", "prompt_tokens_total"),
    },
    running=("num_requests_running",),
    queued=("num_requests_waiting",),
    cache_use=("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    decoded=("generation_tokens_total",),
    prompts_hold_cached=True,
)
REMEDIES = {
    "preemption": Remedy(
        "Raise --kv-cache-memory-bytes or --gpu-memory-utilization, or lower --max-num-seqs.",
        price="More memory, or a longer queue.",
    ),
    "slots": Remedy(
        "Raise --max-num-seqs or the KV cache.", {"--max-num-seqs": "{slots}"}, "Each request's tokens come slower."
    ),
}

ADAPTER = Adapter(
    name="vLLM",
    engine="vLLM",
    word="vllm",
    started_as=r"vllm serve|vllm\.entrypoints\..*",
    ports=(8000,),
    api="metrics",
    public_flags=PUBLIC_FLAGS,
    metrics=METRICS,
    owner="vllm",
    remedies=REMEDIES,
)
