"""`Memo`: results that are slow to measure, kept for the next run on the same model and samples."""

import io
import logging
import sqlite3
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

from quantline.files import digest
from quantline.signature import Array

_LOG = logging.getLogger(__name__)
_TABLES = """
PRAGMA page_size = 65536;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS basis (digest TEXT);
CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, arrays BLOB);
"""


class Memo:
    """Named arrays by key. It may forget: without a database, it keeps nothing at all.

    Only the thread that made it may use it.
    """

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._database = database

    def __contains__(self, key: object) -> bool:
        return bool(self._find("1", key))

    def get(self, key: object) -> dict[str, Array] | None:
        with suppress(zipfile.BadZipFile, ValueError):  # damage only costs time
            for content in self._find("arrays", key):
                return dict(np.load(io.BytesIO(content)))
        return None

    def put(self, key: object, arrays: Mapping[str, Array]) -> None:
        if self._database is None:
            return
        np.savez(stream := io.BytesIO(), allow_pickle=False, **arrays)
        with suppress(sqlite3.Error):
            query = "INSERT OR REPLACE INTO results VALUES (?, ?)"
            self._database.execute(query, [digest(key), stream.getbuffer()])

    def array(self, key: object, compute: Callable[[], Array]) -> Array:
        """Return the array that is kept under the key, or else compute and keep it."""
        if (found := self.get(key)) is None:
            self.put(key, found := {"array": compute()})
        return found["array"]

    def _find(self, column: str, key: object) -> list[bytes]:
        with suppress(sqlite3.Error):
            if self._database:
                query = f"SELECT {column} FROM results WHERE key = ?"
                return [row[0] for row in self._database.execute(query, [digest(key)])]
        return []


@contextmanager
def open_memo(path: Path, basis: str) -> Iterator[Memo]:
    """Open the memo in a file. `basis` is a hash of what all of its results depend on."""
    if not _rests_on(path, basis):
        path.unlink(missing_ok=True)
    try:
        database = sqlite3.connect(path)
        database.executescript(_TABLES)
        database.execute("DELETE FROM basis")
        database.execute("INSERT INTO basis VALUES (?)", [basis])
    except sqlite3.Error as error:  # some network file systems have no locks
        _LOG.info("Cannot keep results in %s: %s", path, error)
        yield Memo()
        return
    with closing(database):
        try:
            yield Memo(database)
        finally:
            with suppress(sqlite3.Error):
                database.commit()


def _rests_on(path: Path, basis: str) -> bool:
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT digest FROM basis").fetchall() == [(basis,)]
    return False
