"""Reads where the desktop apps of Ollama and LM Studio were told to keep their models.

An app that is not installed, or whose settings cannot be read, has simply not moved its store.
"""

import json
import os
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path


def ollama_database() -> Path:
    """Return the file in which Ollama's app keeps its settings."""
    system = sys.platform
    if system == "win32":
        return Path(os.environ.get("LOCALAPPDATA", ""), "Ollama/db.sqlite")
    if system == "darwin":
        return Path.home() / "Library/Application Support/Ollama/db.sqlite"
    return Path.home() / ".ollama/db.sqlite"


def moved_ollama_store() -> Path | None:
    """Return the "Model location" that is set in Ollama's app, if there is one."""
    database = ollama_database().absolute()
    try:
        # A running app has its latest changes in a write-ahead log. Without one, even a read-only connection
        # would create that log in the app's folder, unless it is told that the file cannot change.
        access = "mode=ro" if Path(f"{database}-wal").exists() else "mode=ro&immutable=1"
        with closing(sqlite3.connect(f"{database.as_uri()}?{access}", uri=True)) as connection:
            row = connection.execute("SELECT models FROM settings WHERE models != ''").fetchone()
    except (OSError, sqlite3.Error):
        return None
    return Path(str(row[0])) if row else None


def lm_studio_stores() -> list[Path]:
    """Return the folders in which LM Studio may keep models. Both its home and its downloads can be moved."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        pointer = Path.home() / ".lmstudio-home-pointer"
        if moved_home := pointer.read_text(encoding="utf-8").strip():
            homes.insert(0, Path(moved_home))

    stores = []
    for home in homes:
        with suppress(OSError, ValueError, TypeError, KeyError):
            settings = json.loads((home / "settings.json").read_bytes())
            if settings["downloadsFolder"]:
                stores.append(Path(settings["downloadsFolder"]))
        stores.append(home / "models")
    return stores
