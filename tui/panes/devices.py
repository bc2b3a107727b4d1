"""Where a model's layers lie, and which device a token's time goes to."""

from collections.abc import Sequence

from rich.text import Text

from llmtop.engine.analysis.devices import ggml_name
from llmtop.engine.analysis.report_format import Device
from llmtop.engine.analysis.totals import stage_matrix
from llmtop.engine.records.stages import Stage
from llmtop.tui.device_text import holdings, stamping_cost, stepping_cost
from llmtop.tui.glyphs import bar, buckets, fit, graph, those_that_fit
from llmtop.tui.moment import Moment
from llmtop.tui.panes.base import Pane
from llmtop.tui.panes.stage_columns import SHARE_WIDTH, TIME_WIDTH, time_and_share
from llmtop.tui.panes.stage_rows import is_outside_the_graph
from llmtop.tui.text import figure, percent, printable

DEVICE_GROUPS = ("attn", "norm", "head", "outside", "embedding", "sample")  # lend their colours to devices, in turn
NAME_WIDTH = 9
BORDER_ROWS = 2
LEAST_WIDTH_FOR_A_LAYER_NUMBER = 3
COLUMNS_A_TICK = 4  # on the ruler, where the cells are too narrow for a number each
LEAST_GRAPH_ROWS = 2
AROUND_THE_GRAPH = "sampling, setup"


def device_colour(moment: Moment, name: str) -> str:
    """Give a device the colour that it has in every pane."""
    if name == "CPU":
        return moment.palette.group("mlp")
    others = sorted({device.name for device in moment.window.report.devices} - {"CPU"} | {name})
    return moment.palette.group(DEVICE_GROUPS[others.index(name) % len(DEVICE_GROUPS)])


def device_label(moment: Moment, name: str) -> Text:
    return Text(fit(printable(name), NAME_WIDTH - 1) + " ", f"bold {device_colour(moment, name)}")


def layer_ruler(columns: list[range], cell_width: int) -> str:
    """Number the columns by their first layers."""
    every = 1 if cell_width >= LEAST_WIDTH_FOR_A_LAYER_NUMBER else COLUMNS_A_TICK
    marked = columns[: len(columns) - every + 1 : every]  # Each number needs the room of `every` columns.
    ruler = "".join(fit(str(column[0]), every * cell_width) for column in marked)
    return ruler.ljust(len(columns) * cell_width)


class LayerMap(Pane):
    """Has a row for each device and a column for each layer. Experts have a row of their own."""

    TITLE = "Layers by device"
    NEEDS = ("devices", "placements")
    TERMS = ("device", "head", "experts")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        palette = moment.palette
        holders = [device for device in moment.window.report.devices if holdings(device)]
        if not holders:
            return self.say("It is not known yet where the layers lie.")
        count = 1 + max((layer for each in holders for layer in (*each.layers, *each.expert_layers)), default=0)
        room = width - NAME_WIDTH - len("embed  head")
        columns = [range(count)[part] for part in buckets(count, room)]  # Several layers may share one.
        cell_width = max(1, room // max(1, len(columns)))
        lines = [Text(f"{'':<{NAME_WIDTH}}embed {layer_ruler(columns, cell_width)} head", palette.dim)]
        for device in holders:
            colour = device_colour(moment, device.name)
            embedding = ("▇▇▇▇▇ ", colour) if device.embedding_mb else ("····· ", palette.faint)
            head = (" ▇▇▇▇", colour) if device.has_head else (" ····", palette.faint)
            layers = self.cells(moment, device.layers, columns, cell_width, colour)
            lines.append(Text.assemble(device_label(moment, device.name), embedding, layers, head))
            if device.expert_layers:
                experts = self.cells(moment, device.expert_layers, columns, cell_width, palette.shade(colour, 0.65))
                lines.append(Text.assemble((fit(" experts", NAME_WIDTH + len("embed ")), palette.dim), experts))
        self.footnote = " · ".join(f"{device.name} {len(device.layers)}" for device in holders) + f" of {count} layers"
        self.styles.height = len(lines) + BORDER_ROWS
        return lines

    def cells(self, moment: Moment, held: Sequence[int], columns: list[range], width: int, colour: str) -> Text:
        """Mark each column in which a device holds a layer."""
        line = Text()
        gap = " " if width > 1 else ""
        for column in columns:
            is_held = any(layer in held for layer in column)
            mark, style = ("▇", colour) if is_held else ("·", moment.palette.faint)
            line.append(mark * (width - len(gap)) + gap, style)
        return line


def part_of(stage: Stage) -> str:
    """Name the row that a stage's time counts to: a device, a direction of copies, or the work around the graph."""
    if stage.kernel == "copy":
        return stage.name.removeprefix("copy ")
    if is_outside_the_graph(stage) or stage.group == "sample":
        return AROUND_THE_GRAPH
    return ggml_name(stage.device)


def is_a_copy(part: str) -> bool:
    """A copy is named after its direction, with an arrow between two devices."""
    return "→" in part


class DeviceTime(Pane):
    """Divides a token's time among the devices and the copies between them."""

    TITLE = "Time by device"
    NEEDS = ("devices", "steps", "stages")
    TERMS = ("device", "copies", "ms/tok", "share", "unattributed", "stepping")

    def colour(self, moment: Moment, part: str) -> str:
        if part == AROUND_THE_GRAPH:
            return moment.palette.dim
        return moment.palette.warm if is_a_copy(part) else device_colour(moment, part)

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        totals = moment.totals
        self.footnote = moment.scope
        if not totals.tokens:
            return self.say(moment.nothing_traced)
        members: dict[str, list[int]] = {}
        for number, stage in enumerate(totals.stages):
            members.setdefault(part_of(stage), []).append(number)
        ns = {part: float(totals.ns[numbers].sum()) for part, numbers in members.items()}
        parts = [part for part in members if ns[part]]
        # Devices come first, then copies, then the rest. Within each kind, the slowest leads.
        parts.sort(key=lambda part: (part == AROUND_THE_GRAPH, is_a_copy(part), -ns[part]))
        lines = self.table(moment, {part: ns[part] for part in parts}, width)

        stepping = self.stepping_lines(moment, width)
        devices = {part: members[part] for part in parts if not is_a_copy(part) and part != AROUND_THE_GRAPH}
        lines += self.histories(moment, devices, width, height - len(lines) - len(stepping))
        return lines + [Text()] * (height - len(lines) - len(stepping)) + stepping

    def table(self, moment: Moment, ns_by_part: dict[str, float], width: int) -> list[Text]:
        """Paint each part's time for a token and its share, and last the time that no stage accounts for."""
        palette = moment.palette
        totals = moment.totals
        name_width = max(len(name) for name in [*ns_by_part, "unattributed"]) + 1
        bar_width = max(0, width - name_width - TIME_WIDTH - SHARE_WIDTH - 1)
        lines = [Text(" " * name_width + "ms/tok".rjust(TIME_WIDTH) + "share".rjust(SHARE_WIDTH), palette.dim)]
        for part, ns in ns_by_part.items():
            colour = self.colour(moment, part)
            share = ns / totals.wall_ns
            name = fit(printable(part), name_width)
            figures = time_and_share(ns / totals.tokens / 1e6, share)
            lines.append(Text.assemble((name, colour), figures, " ", (bar(share, bar_width), colour)))
        rest = time_and_share(totals.unattributed_ns / totals.tokens / 1e6, totals.unattributed_share)
        return [*lines, Text("unattributed".ljust(name_width) + rest, palette.dim)]

    def histories(self, moment: Moment, devices: dict[str, list[int]], width: int, height: int) -> list[Text]:
        """Graph each device's time for a token over the last passes, if there is room."""
        totals = moment.totals
        rows = height // max(1, len(devices)) - 1
        if rows < LEAST_GRAPH_ROWS:
            return []
        tokens = [[max(1, step.tokens)] for step in totals.steps]
        ms_per_token = stage_matrix(totals.steps, len(totals.stages)) / tokens / 1e6  # [step][stage]
        lines = []
        for name, numbers in devices.items():
            times = ms_per_token[:, numbers].sum(1)
            columns = [float(times[part].mean()) for part in buckets(len(times), width)]
            scale = (f"ms/tok in each pass, up to {figure(max(columns))}", moment.palette.dim)
            lines.append(Text.assemble(device_label(moment, name), scale))
            lines += [Text(row, device_colour(moment, name)) for row in graph(columns, width, rows)]
        return lines

    def stepping_lines(self, moment: Moment, width: int) -> list[Text]:
        """Say whether the devices' stages are timed, and what that costs."""
        stepping = moment.window.report.stepping
        if moment.is_stepping:
            words = "Stepping is on. S turns it off." if moment.can_step else ""
        else:
            words = moment.how_to_step
        if stepping:
            words += f" {stepping_cost(stepping)}."
        elif stamping := moment.window.report.stamping:
            words += f" {stamping_cost(stamping)}"
        return list(Text(words.strip(), moment.palette.dim).wrap(self.app.console, width)) if words else []


def sensor_facts(device: Device) -> list[str]:
    """Give what a device's sensors say, the most telling first."""
    facts = []
    if device.watts is not None:
        facts.append(figure(device.watts, "W"))
    if device.joules_per_token is not None:
        facts.append(figure(device.joules_per_token, "J/tok"))
    if device.clock_mhz is not None:
        limit = f"/{device.max_clock_mhz:.0f}" if device.max_clock_mhz else ""
        facts.append(f"{device.clock_mhz:.0f}{limit} MHz")
    if device.busy_share is not None:
        facts.append(f"{percent(device.busy_share)} busy")
    return facts


class Power(Pane):
    """Shows power, energy for a token and clocks, for each device that has a sensor."""

    TITLE = "Power and clocks"
    NEEDS = ("devices", "sensors")
    TERMS = ("W", "J/tok", "MHz", "busy")

    def draw(self, moment: Moment, width: int, height: int) -> list[Text]:
        window = moment.window
        devices = [device for device in window.report.devices if sensor_facts(device)]
        if not devices:
            return self.say("No sensor has answered lately.")
        samples = [each for reading in window.stream.readings for each in reading.devices]
        samples += [each for load in window.system_loads for each in load.devices]
        lines = []
        for device in devices:
            facts = those_that_fit([Text(fact) for fact in sensor_facts(device)], width - NAME_WIDTH)
            own = [Text.assemble(device_label(moment, device.name), facts)]
            if device.throttle_reasons:
                reasons = printable(f"held back by {', '.join(device.throttle_reasons)}")
                own.append(Text(fit(reasons, width), moment.palette.warm))
            watts = [each.watts for each in samples if each.name == device.name and each.watts is not None]
            rows = height // len(devices) - len(own)
            if watts and rows > 0:
                colour = moment.palette.shade(device_colour(moment, device.name), 0.7)
                own += [Text(row, colour) for row in graph(watts, width, rows)]
            lines += own
        self.footnote = "recent means"
        return lines
