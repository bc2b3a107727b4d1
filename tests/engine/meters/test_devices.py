"""The sensors, against files laid out as Linux's are, and a mock of NVML's functions."""

from types import SimpleNamespace

import pynvml
import pytest

from llmtop.engine.meters.devices import DeviceMeter
from llmtop.engine.meters.nvidia import HOST_PID_NAMESPACE, THROTTLE_REASONS, Card, cuda_order

AMD = "sys/bus/pci/drivers/amdgpu/0000:03:00.0"
NVIDIA = "sys/bus/pci/drivers/nvidia/0000:01:00.0"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def test_a_machine_without_sensors_says_nothing(tmp_path):
    assert DeviceMeter(root=tmp_path).sample() == []


def test_rapl_wraps_around_and_counts_only_packages(tmp_path):
    zones = tmp_path / "sys/class/powercap"
    write(zones / "intel-rapl:0", {"name": "package-0", "energy_uj": 9_000_000, "max_energy_range_uj": 10_000_000})
    write(zones / "intel-rapl:0:0", {"name": "core", "energy_uj": 0})
    meter = DeviceMeter(root=tmp_path)
    write(zones, {"intel-rapl:0/energy_uj": 2_000_000, "intel-rapl:0:0/energy_uj": 1_000_000})
    assert [(each.name, each.joules) for each in meter.sample()] == [("CPU", 3)]
    (zones / "intel-rapl:0/energy_uj").unlink()
    assert meter.sample() == []


def test_amdgpu_counts_each_client_once_and_lets_a_card_sleep(tmp_path):
    write(tmp_path / AMD, {"mem_info_vram_total": 8000, "hwmon/hwmon2/power1_average": 95_000_000})
    client = "drm-driver:\tamdgpu\ndrm-pdev:\t0000:03:00.0\ndrm-client-id:\t4\n"
    client += "drm-memory-vram:\t4 KiB\ndrm-memory-gtt: \t2 MiB"
    write(tmp_path / "proc/7/fdinfo", {"3": client, "4": client})
    meter = DeviceMeter(7, tmp_path)
    (gpu,) = meter.sample()
    assert (gpu.name, gpu.total_bytes, gpu.watts) == ("GPU0", 8000, 95)
    assert (gpu.process_bytes, gpu.spilled_bytes) == (4096, 2 << 20)
    assert meter.sample(is_busy=False) == []
    write(tmp_path / AMD, {"power/runtime_status": "suspended"})
    assert meter.sample()[0].watts is None


@pytest.mark.parametrize(
    ("names", "variables", "order"),
    [
        ("xx", {}, ["GPU-a", "GPU-b"]),
        ("xx", {"CUDA_VISIBLE_DEVICES": "1,-1,0"}, ["GPU-b"]),
        ("xx", {"CUDA_VISIBLE_DEVICES": ""}, []),
        ("xy", {"CUDA_VISIBLE_DEVICES": "1"}, []),
        ("xy", {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["GPU-b"]),
        ("xy", {"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-a"}, ["GPU-b", "GPU-a"]),
    ],
)
def test_cuda_numbers_only_what_is_certain(names, variables, order):
    assert cuda_order([Card(0, "GPU-a", names[0]), Card(1, "GPU-b", names[1])], variables) == order


def test_nvml_gives_the_counter_s_difference_and_skips_failing_queries(tmp_path, monkeypatch):
    write(tmp_path / NVIDIA, {"power/runtime_status": "suspended"})
    (tmp_path / "proc/self/ns").mkdir(parents=True)
    (tmp_path / "proc/self/ns/pid").symlink_to(HOST_PID_NAMESPACE)
    meter = DeviceMeter(root=tmp_path)
    millijoules = iter([1000, 3500])
    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": lambda _: pynvml.c_nvmlDevice_t(),
        "nvmlDeviceGetMemoryBusWidth": lambda _: 384,
        "nvmlDeviceGetMaxClockInfo": lambda _, clock: 10501 if clock == pynvml.NVML_CLOCK_MEM else 3120,
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [SimpleNamespace(pid=meter.pid, usedGpuMemory=77)],
        "nvmlDeviceGetTotalEnergyConsumption": lambda _: next(millijoules),
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    }
    for name, answer in answers.items():  # All other functions are the real ones, which fail without a driver.
        monkeypatch.setattr(pynvml, name, answer)
    assert meter.sample()[0].process_bytes == 0
    assert meter.nvidia.opening is None
    write(tmp_path / NVIDIA, {"power/runtime_status": "active"})
    meter.nvidia.start()
    meter.nvidia.opening.join()
    meter.nvidia.cuda_uuids = ["0"]  # whatever CUDA_VISIBLE_DEVICES the tests run with
    assert meter.sample()[0].joules is None
    (gpu,) = meter.sample()
    assert (gpu.name, gpu.process_bytes, gpu.joules, gpu.total_bytes) == ("CUDA0", 77, 2.5, None)
    assert gpu.throttle_reasons == ("heat",)
    assert round(gpu.rated_gb_s) == 1008  # These are an RTX 4090's bus and clock, and its maker's figure.
    assert THROTTLE_REASONS[pynvml.nvmlClocksEventReasonSwPowerCap] == "power cap"
