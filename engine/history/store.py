"""The history's SQLite file: its tables, and how a monitor writes to it.

It has a rollback journal, so it is one file that any reader can open, and a kill between two writes cannot damage it.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import platformdirs

from llmtop.engine.common.errors import InputError
from llmtop.engine.common.files import OWNER_ONLY
from llmtop.engine.history.encoding import packed, unpacked
from llmtop.engine.history.periods import HOUR_S, Period, merged

VERSION = 1
APPLICATION_ID = 0x6C6C6D74  # "llmt"
# A watch is one unbroken time in which a monitor followed one server. `at` is in seconds since 1970.
SCHEMA = f"""
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN;
    PRAGMA application_id = {APPLICATION_ID};
    PRAGMA user_version = {VERSION};
    CREATE TABLE watches (watch INTEGER PRIMARY KEY, server TEXT, header BLOB);
    CREATE TABLE models (watch INTEGER, number INTEGER, at INTEGER, record BLOB, PRIMARY KEY (watch, number));
    CREATE TABLE minutes (
        watch INTEGER, number INTEGER, at INTEGER, period BLOB, requests BLOB, UNIQUE (watch, number)
    );
    CREATE INDEX minutes_by_time ON minutes (watch, at);
    CREATE TABLE hours (watch INTEGER, at INTEGER, period BLOB, PRIMARY KEY (watch, at));
    CREATE TABLE incidents (watch INTEGER, number INTEGER, at INTEGER, stretch BLOB, PRIMARY KEY (watch, number));
    COMMIT;
"""
HOURS_AT_A_TIME = 4  # that are summed up between two writes


class Row(NamedTuple):
    """What to write into a table. It replaces an earlier row with the same key, such as the same minute so far."""

    table: str
    key: tuple[int, ...]
    values: tuple[int | str | bytes, ...]


def default_store() -> Path:
    return platformdirs.user_data_path("llmtop") / "history.sqlite"


def check_version(connection: sqlite3.Connection, path: Path) -> bool:
    """Refuse a file that is no store, or a newer one. Tell whether it has its tables yet."""
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if not application and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        return False
    if application != APPLICATION_ID:
        raise InputError(f"{path} is another program's database. Give --store another name.")
    if version > VERSION:
        raise InputError(f"{path} is a history of version {version}, and this llmtop knows {VERSION}. Upgrade llmtop.")
    return True


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Open a store that exists. SQLite may write to it only to undo a write that a kill cut short."""
    if not path.is_file():
        raise InputError(f"There is no history at {path}. `llmtop monitor` keeps one, and --store names another.")
    try:
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=30)
        if check_version(connection, path):
            return connection
    except sqlite3.Error as error:
        raise InputError(f"Cannot read the history {path}: {error}. Check the path, and whose file it is.") from None
    raise InputError(f"The history {path} is empty. Let `llmtop monitor` watch a server first.")


class Store:
    """The writing end. Each method raises sqlite3.Error if the disk is full or a reader holds the file for long."""

    def __init__(self, path: Path) -> None:
        try:
            path.touch(OWNER_ONLY)
            self.connection = sqlite3.connect(path, timeout=1)
            if not check_version(self.connection, path):
                self.connection.executescript(SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot keep a history in {path}: {error}. Give --store another place.") from None

    def write(self, rows: Iterable[Row]) -> None:
        """Write all rows, or none."""
        with self.connection:
            for table, key, values in rows:
                marks = ", ".join("?" * len(key + values))
                self.connection.execute(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", key + values)
                if table == "minutes":  # It may have come late, after a full disk or a change of the clock.
                    hour = int(values[0]) // HOUR_S * HOUR_S
                    self.connection.execute("DELETE FROM hours WHERE watch = ? AND at = ?", (key[0], hour))

    def sum_up_hours(self, now_s: int, most: int = HOURS_AT_A_TIME) -> None:
        """Give past hours a row of their own, so that a report on a month need not read each minute."""
        missing = f"""
            SELECT DISTINCT watch, at / {HOUR_S} * {HOUR_S} FROM minutes WHERE at < ?
            EXCEPT SELECT watch, at FROM hours LIMIT ?
        """
        for watch, hour in self.connection.execute(missing, (now_s // HOUR_S * HOUR_S, most)).fetchall():
            query = "SELECT period FROM minutes WHERE watch = ? AND at >= ? AND at < ?"
            with closing(self.connection.execute(query, (watch, hour, hour + HOUR_S))) as rows:
                period = merged((unpacked(data, Period) for (data,) in rows), HOUR_S)
            self.write([Row("hours", (watch, hour), (packed(period),))])

    def forget_before(self, at_s: int) -> None:
        """Delete whole hours that are older, and the watches of which nothing is left."""
        hour = at_s // HOUR_S * HOUR_S
        with self.connection:
            for table in ("minutes", "hours", "incidents"):
                self.connection.execute(f"DELETE FROM {table} WHERE at < ?", (hour,))
            for table in ("models", "watches"):
                self.connection.execute(f"DELETE FROM {table} WHERE watch NOT IN (SELECT watch FROM minutes)")
        self.connection.executescript("PRAGMA incremental_vacuum")

    def close(self) -> None:
        self.connection.close()
