"""Findings about a GPU's presence, memory and clocks. They hold for servers and for llmtop's own llama.cpp engine."""

import re

from llmtop.engine.adapters import uses_ggml
from llmtop.engine.adapters.llama_server import GPU_LAYERS
from llmtop.engine.analysis.devices import NOT_LOCAL_GPUS
from llmtop.engine.analysis.findings.remedies import for_program
from llmtop.engine.analysis.report_format import Device, Finding, Report

# These draw in software or share the processor's memory, so moving a model to them often gains nothing.
WEAK_GPUS = re.compile(
    r"llvmpipe|lavapipe|swiftshader|basic render|\bU?HD Graphics|Iris|Radeon(\(TM\))? Graphics", re.I
)
DEVICE_FLAGS = ("-dev", "--device", "LLAMA_ARG_DEVICE")
SMALLEST_USEFUL_MB = 2000
FULL_SHARE = 0.9  # of a GPU's memory
LEAST_SPILL_MB = 500  # Staging buffers lie in system memory by design.
LOW_CLOCK_SHARE = 0.75  # of the highest clock
WORKING_SHARE = 0.3  # of the time; a card that works less lowers its clock by design


def is_local_gpu(device: Device) -> bool:
    return not device.name.startswith(NOT_LOCAL_GPUS)


def title(device: Device) -> str:
    return f"{device.name} ({device.description})" if device.description else device.name


def gpus_in_use(report: Report) -> list[Device]:
    return [device for device in report.devices if is_local_gpu(device) and (device.weights_mb or device.process_mb)]


def is_worth_using(device: Device) -> bool:
    """Tell whether a device is a GPU that is likely to beat the processor."""
    is_small = device.total_mb is not None and device.total_mb < SMALLEST_USEFUL_MB
    return is_local_gpu(device) and not (is_small or device.is_integrated or WEAK_GPUS.search(device.description))


def gpu_unused(report: Report) -> Finding | None:
    """Find a capable GPU that holds none of the model."""
    others = [device for device in report.devices if not device.name.startswith(("CPU", "BLAS"))]
    if any(device.weights_mb or device.layers for device in others):
        return None
    if any(device.layers for device in report.devices):
        evidence = "All of the model's weights are on the processor."
    elif report.engine_info.device_bytes == 0:
        evidence = "By its settings, or by its own account, the server keeps every layer on the processor."
    elif not report.engine_info.device and all(device.process_mb == 0 for device in others):
        evidence = "The driver counts no memory of this process on any GPU."
    else:
        return None
    gpu = max(filter(is_worth_using, others), key=lambda device: device.total_mb or 0, default=None)
    if gpu is None:
        return None
    advice = for_program(
        report,
        own="Pass --gpu-layers all. That needs a llama-cpp-python that was built for this GPU.",
        llama="Start it without -ngl and -dev, so that it offloads what fits. "
        "If --list-devices does not show the GPU, use a GPU build or reload the driver.",
        ollama="Remove any num_gpu 0, and restart Ollama so that it looks for GPUs again. Its log says what it found.",
    )
    flags: dict[str, str | None] = {flag: None for flag in (*GPU_LAYERS, *DEVICE_FLAGS) if flag in report.flags}
    if report.spellings and "--fit" not in report.spellings:  # An older build offloads only what it is told to.
        advice = "Start it with -ngl N, and raise N while the GPU's memory lasts."
    if gpu.total_mb and gpu.used_mb is not None:
        evidence += f" {gpu.total_mb - gpu.used_mb:,.0f} of the GPU's {gpu.total_mb:,.0f} MB are free."
        if gpu.used_mb >= FULL_SHARE * gpu.total_mb:
            advice = f"Stop what fills the GPU's memory. {advice}"
    return Finding(
        name="gpu_unused",
        engine=report.engine,
        gain=0.8,
        summary=f"The model runs on the processor, and {title(gpu)} holds none of it.",
        evidence=evidence,
        advice=advice,
        flags=flags if "--fit" in report.spellings else {},
        price="It takes the GPU's memory.",
    )


def vram_spill(report: Report) -> Finding | None:
    """Find a full GPU whose driver keeps the excess in system memory, which it reads over the bus."""
    for gpu in gpus_in_use(report):
        spilled = gpu.spilled_mb or 0
        is_full = gpu.total_mb and (gpu.used_mb or 0) >= FULL_SHARE * gpu.total_mb
        # Vulkan keeps the processor's part of the model in memory that the driver counts in the same way.
        host = [device for device in report.devices if device.name == "CPU"]
        by_design = sum((each.weights_mb or 0) + (each.kv_cache_mb or 0) + (each.scratch_mb or 0) for each in host)
        if gpu.is_integrated or not is_full or spilled - by_design < LEAST_SPILL_MB:
            continue
        return Finding(
            name="vram_spill",
            engine=report.engine,
            gain=0.7,
            summary=f"{title(gpu)} is full, and its driver uses system memory in its place.",
            evidence=f"{gpu.used_mb:,.0f} of its {gpu.total_mb:,.0f} MB are taken, and the process has "
            f"{spilled:,.0f} MB of system memory mapped to it.",
            advice=for_program(
                report,
                own="Use a smaller --context, --cache-type q8_0 or fewer --gpu-layers.",
                llama="Start it with a smaller -c or -ub, with -ctk q8_0 -ctv q8_0, or with a lower -ngl.",
                ollama="Use a smaller num_ctx, OLLAMA_KV_CACHE_TYPE=q8_0 or a lower num_gpu.",
            ),
        )
    return None


def throttled(report: Report) -> Finding | None:
    """Find a working GPU with a low clock. A card at full load is meant to reach its power cap, so that is no fault."""
    for gpu in gpus_in_use(report):
        reasons = [reason for reason in gpu.throttle_reasons if reason != "power cap"]
        is_idle = gpu.busy_share is not None and gpu.busy_share < WORKING_SHARE
        if not reasons or is_idle or not gpu.clock_mhz or not gpu.max_clock_mhz:
            continue
        clock_share = gpu.clock_mhz / gpu.max_clock_mhz
        if clock_share >= LOW_CLOCK_SHARE:
            continue
        return Finding(
            name="throttled",
            engine=report.engine,
            gain=(1 - clock_share) * (gpu.share or gpu.busy_share or 1),
            summary=f"{title(gpu)} runs at {clock_share:.0%} of its highest clock.",
            evidence=f"At work it averaged {gpu.clock_mhz:,.0f} of {gpu.max_clock_mhz:,.0f} MHz. "
            f"Its driver gives as the reason: {', '.join(reasons)}.",
            advice="Improve its cooling." if "heat" in reasons else "Check its power supply, and use mains power.",
        )
    return None


RULES = (gpu_unused, vram_spill, throttled)


def find_gpu_faults(report: Report) -> list[Finding | None]:
    """Apply these rules, once a model of llama.cpp's has worked."""
    has_worked = report.decode.tokens or (report.symptoms and report.symptoms.busy_readings)
    if not uses_ggml(report.engine) or not has_worked:  # Other engines have no GPU code, or work in unseen processes.
        return []
    return [rule(report) for rule in RULES]
