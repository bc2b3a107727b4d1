"""Each device's memory, by use and against its capacity."""

from rich.text import Text

from llmtop.engine.analysis.report_format import Device
from llmtop.tui.glyphs import bar, fit, packed, spread
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane
from llmtop.tui.panes.devices import NAME_WIDTH, device_label
from llmtop.tui.text import megabytes, printable

PART_GROUPS = {"weights": "mlp", "KV": "attn", "scratch": "norm", "model": "head", "rest": "head", "others": "other"}
LEAST_ROWS_FOR_A_LIST = 7  # for each device; with fewer, the parts share lines


def memory_parts(device: Device) -> dict[str, float]:
    """Divide the megabytes in use. `rest` is the model's process beyond ggml's buffers, such as a driver's context."""
    buffers = {"weights": device.weights_mb, "KV": device.kv_cache_mb, "scratch": device.scratch_mb}
    parts = {name: mb for name, mb in buffers.items() if mb}
    if device.process_mb:
        name = "rest" if parts else "model"
        parts[name] = device.process_mb - sum(parts.values())
    parts = {name: mb for name, mb in parts.items() if mb > 0}
    if device.used_mb and device.used_mb > sum(parts.values()):
        name = "others" if parts or device.process_mb is not None else "in use"
        parts[name] = device.used_mb - sum(parts.values())
    return parts


class DeviceMemory(Pane):
    """Has a bar for each device, which is full at its capacity."""

    TITLE = "Memory by device"
    NEEDS = ("devices",)
    TERMS = ("weights", "KV cache", "scratch", "rest", "others")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        devices = [device for device in moment.window.report.devices if memory_parts(device)]
        if not devices:
            return self.say("No device has told of its memory.")
        devices.sort(key=lambda device: device.name == "CPU")  # The processor has the Memory view too.
        has_room = height // len(devices) >= LEAST_ROWS_FOR_A_LIST
        lines = []
        for device in devices:
            lines += self.summary(moment, device, width)
            if has_room and device.description:
                lines.append(Text(fit(printable(device.description), width), moment.palette.dim))
            lines += self.legend(moment, device, width, one_to_a_line=has_room)
            if has_room:
                lines.append(Text())
        return lines[:-1] if has_room else lines

    def summary(self, moment: Moment, device: Device, width: int) -> list[Text]:
        """Give the memory in use, a bar of its parts if the capacity is known, and what has spilled."""
        palette = moment.palette
        parts = memory_parts(device)
        used_mb = sum(parts.values())
        amount = megabytes(used_mb) + (f" of {megabytes(device.total_mb)}" if device.total_mb else "")
        lines = [spread(device_label(moment, device.name), Text(amount), width)]
        if device.total_mb:
            gauge = Text()
            reached_mb = 0.0
            for name, mb in parts.items():
                reached_mb += mb
                end = max(1, round(min(1, reached_mb / device.total_mb) * width))
                gauge.append("■" * (end - len(gauge)), palette.group(PART_GROUPS.get(name, "other")))
            gauge.append("·" * (width - len(gauge)), palette.faint)
            lines.append(gauge)
        if device.spilled_mb:
            lines.append(Text(f"{megabytes(device.spilled_mb)} in system memory", palette.warm))
        return lines

    def legend(self, moment: Moment, device: Device, width: int, *, one_to_a_line: bool) -> list[Text]:
        """Name each part with its size: on a line of its own with a bar, or else as many to a line as fit."""
        lines: list[Text] = []
        parts = memory_parts(device)
        for name, mb in parts.items():
            colour = moment.palette.group(PART_GROUPS.get(name, "other"))
            if one_to_a_line:
                label = Text.assemble((f"{name:<{NAME_WIDTH}}", colour), f"{megabytes(mb):>8} ")
                share = bar(mb / sum(parts.values()), width - label.cell_len)
                lines.append(Text.assemble(label, (share, moment.palette.shade(colour, 0.7))))
            else:
                lines.append(Text.assemble((name, colour), f" {megabytes(mb)}"))
        return lines if one_to_a_line else packed(lines, width)
