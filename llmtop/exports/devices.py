"""The parts of a report that tell of devices. They are empty when the processor did all the work and has no sensor."""

from collections.abc import Callable

from llmtop.engine.analysis.devices import nearness_to_a_gpus_limit
from llmtop.engine.analysis.report_format import Device, Report
from llmtop.engine.records.stages import DEVICE_GRAPH
from llmtop.exports.document import Facts, Table
from llmtop.tui.device_text import holdings, stamping_cost, stepping_cost
from llmtop.tui.text import MISSING, figure, megabytes, number, percent

Columns = dict[str, Callable[[Device], str]]
WORK: Columns = {
    "share": lambda device: percent(device.share, 1),
    "copies": lambda device: percent(device.copy_share or None, 1),
    "weights": lambda device: megabytes(device.weights_mb),
    "KV cache": lambda device: megabytes(device.kv_cache_mb),
    "scratch": lambda device: megabytes(device.scratch_mb),
    "capacity": lambda device: megabytes(device.total_mb),
    "<holds": lambda device: holdings(device) or MISSING,
}
SENSORS: Columns = {
    "used": lambda device: megabytes(device.used_mb),
    "by the model": lambda device: megabytes(device.process_mb),
    "spilled": lambda device: megabytes(device.spilled_mb or None),
    "busy": lambda device: percent(device.busy_share),
    "MHz": lambda device: number(device.clock_mhz, 0),
    "watts": lambda device: figure(device.watts),
    "J/token": lambda device: figure(device.joules_per_token),
    "<held back by": lambda device: ", ".join(device.throttle_reasons) or MISSING,
}


def table_of(title: str, devices: list[Device], columns: Columns) -> Table:
    """Lay out only the columns and the devices that have a figure."""
    known = {name: cell for name, cell in columns.items() if any(cell(device) != MISSING for device in devices)}
    rows = []
    for device in devices:
        cells = ["" if cell(device) == MISSING else cell(device) for cell in known.values()]
        if any(cells):
            rows.append([device.name, *cells])
    return Table(title, ("<device", *known), rows)


def parts(report: Report) -> list[Facts | Table]:
    """Give the devices' work, their sensors, their names and what it cost to time their stages."""
    devices = report.devices if any(device.name != "CPU" for device in report.devices) else []
    facts = [(device.name, device.description) for device in devices if device.description and device.name != "CPU"]
    if nearness := nearness_to_a_gpus_limit(devices):
        facts.append(("bandwidth", nearness))
    if report.stamping:
        facts.append(("timestamps", stamping_cost(report.stamping)))
    if report.stepping:
        facts.append(("stepping", stepping_cost(report.stepping)))
    elif any(row.name == DEVICE_GRAPH for row in report.stages):
        facts.append(("device_graph", "is all of a device's stages together. --trace-every N times them one by one."))
    return [table_of("Devices", devices, WORK), Facts("", facts), table_of("Sensors", report.devices, SENSORS)]
