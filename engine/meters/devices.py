"""Reads every sensor of the machine's devices, on behalf of one process."""

import os
from pathlib import Path

from llmtop.engine.meters.amdgpu import AmdMeter
from llmtop.engine.meters.nvidia import NvidiaMeter
from llmtop.engine.meters.rapl import RaplMeter
from llmtop.engine.records.readings import DeviceCounters

NVML_START_SECONDS = 5.0


class DeviceMeter:
    """Samples the devices for the process `pid`, or for this one. Without sensors, a sample is empty and free."""

    def __init__(self, pid: int = 0, root: Path = Path("/")) -> None:
        self.pid = pid or os.getpid()
        self.processor = RaplMeter(root)
        self.nvidia = NvidiaMeter(self.pid, root)
        self.amd = AmdMeter(self.pid, root)
        self.cuda_names: dict[int, str] = {}  # by NVML's number; a card keeps its name when the process ends
        self.has_sampled = False

    def sample(self, *, is_busy: bool = True) -> list[DeviceCounters]:
        """Read the sensors. A GPU whose name in ggml is not certain is called GPU0, GPU1 and so on."""
        gpus = self.nvidia.sample(is_busy=is_busy)
        for number, gpu in enumerate(gpus):
            if gpu.name:
                self.cuda_names[number] = gpu.name
                gpu.former_name = f"GPU{number}"
            gpu.name = self.cuda_names.get(number, f"GPU{number}")
        if is_busy or not self.has_sampled:
            for number, gpu in enumerate(self.amd.sample(), start=max(len(gpus), len(self.nvidia.folders))):
                gpu.name = f"GPU{number}"
                gpus.append(gpu)
        else:
            self.amd.rest()
        self.has_sampled = True
        return self.processor.sample() + gpus


def list_gpus(root: Path = Path("/")) -> list[DeviceCounters]:
    """Read the memory of each GPU once. This waits for NVML, and may wake a card to ask it."""
    meter = DeviceMeter(root=root)
    meter.nvidia.folders = []  # Without its folder, no card counts as asleep.
    meter.nvidia.start()
    if meter.nvidia.opening:
        meter.nvidia.opening.join(NVML_START_SECONDS)
    return [device for device in meter.sample() if device.total_bytes]
