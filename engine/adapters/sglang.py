"""SGLang, which is seen through its metrics."""

from llmtop.engine.adapters.adapter import Adapter, MetricNames, Remedy, names

PUBLIC_FLAGS = names("""
    --model --model-path --served-model-name --tokenizer-path --host --port --dtype --kv-cache-dtype --quantization
    --load-format --context-length --max-total-tokens --max-prefill-tokens --device --attention-backend
    --sampling-backend --schedule-policy --speculative-algorithm --speculative-draft-model-path --tool-call-parser
    --reasoning-parser
""")
METRICS = MetricNames(
    prefix="sglang:",
    counters={
        "requests": ("time_to_first_token_seconds_count",),
        "prompt_tokens": ("prompt_tokens_total",),
        "cached_tokens": ("cached_tokens_total",),
        "generated_tokens": ("generation_tokens_total",),
        "preemptions": ("num_retracted_requests_total",),
        "prompt_ns": ("per_stage_req_latency_seconds_sum/prefill_forward",),
        "timed_prompt_tokens": ("realtime_tokens_total/prefill_compute",),
        "generation_ns": ("inter_token_latency_seconds_sum",),
        "timed_generated_tokens": ("inter_token_latency_seconds_count",),
        "request_ns": ("e2e_request_latency_seconds_sum",),
        "first_token_ns": ("time_to_first_token_seconds_sum",),
        "queue_ns": ("queue_time_seconds_sum",),
        "read_prompts": ("per_stage_req_latency_seconds_count/prefill_forward",),
        "read_tokens": ("realtime_tokens_total/prefill_compute",),
        "prompt_passes": ("cuda_graph_passes_total/prefill_none",),
        "graphed_prompt_passes": ("cuda_graph_passes_total/prefill_cuda_graph",),
    },
    running=("num_running_reqs",),
    queued=("num_queue_reqs",),
    cache_use=("token_usage",),
    decoded=("realtime_tokens_total/decode",),
    prompts_hold_cached=True,
)
REMEDIES = {
    "preemption": Remedy(
        "Raise --max-total-tokens or --mem-fraction-static, or lower --max-running-requests.",
        price="More memory, or a longer queue.",
    ),
    "slots": Remedy(
        "Raise --max-running-requests or the KV cache.",
        {"--max-running-requests": "{slots}"},
        "Each request's tokens come slower.",
    ),
}

ADAPTER = Adapter(
    name="SGLang",
    engine="SGLang",
    word="sglang",
    started_as=r"sglang serve|sglang\.launch_server .*",
    ports=(30000,),
    api="metrics",
    public_flags=PUBLIC_FLAGS,
    metrics=METRICS,
    metrics_flag="--enable-metrics",
    owner="sglang",
    remedies=REMEDIES,
)
