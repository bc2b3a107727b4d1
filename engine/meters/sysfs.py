"""Reads Linux's files about devices. A file that is missing or forbidden gives nothing."""

from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def cards_of(driver: str, root: Path) -> list[Path]:
    """List the folders of a driver's PCI devices, in the order of the bus."""
    # Windows takes a colon in a pattern for a drive.
    return sorted(path for path in (root / "sys/bus/pci/drivers" / driver).glob("*.*") if path.name.count(":") == 2)


def is_asleep(card: Path) -> bool:
    """Tell whether a card is powered down. The kernel answers this, while a question to the driver may wake it."""
    return read_text(card / "power/runtime_status") in ("suspended", "suspending")
