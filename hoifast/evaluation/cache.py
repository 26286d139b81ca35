"""Keeps a model's output for an image or a text, under a digest of everything that it depends on."""

import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hoifast.errors import HoifastError
from hoifast_engines.storage import cache_dir

DAY = 86_400
USED_FOR, KEPT_FOR = 30 * DAY, 40 * DAY  # a run under way never loses a row to one that starts later
TABLE = """
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, made REAL NOT NULL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_age ON results (made);
"""


class Cache:
    """Rows expire, since nothing else tells that their image is gone or their model replaced."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._now = database, time.time()
        database.executescript(TABLE)
        with database:
            database.execute("DELETE FROM results WHERE made < ?", (self._now - KEPT_FOR,))

    def __contains__(self, key: str) -> bool:
        query = "SELECT 1 FROM results WHERE key = ? AND made > ?"
        return self._database.execute(query, (key, self._now - USED_FOR)).fetchone() is not None

    def __getitem__(self, key: str) -> NDArray[np.float32]:
        (value,) = self._database.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()
        return np.frombuffer(value, "<f4")

    def update(self, vectors: Mapping[str, NDArray[np.float32]]) -> None:
        rows = ((key, self._now, vector.astype("<f4").tobytes()) for key, vector in vectors.items())
        with self._database:
            self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)


@dataclass(frozen=True)
class Stored:
    """Vectors that stay on disk until some of them are asked for."""

    cache: Cache
    keys: Sequence[str]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        return np.stack([self.cache[key] for key in self.keys[rows]])


@contextmanager
def open_cache() -> Iterator[Cache]:
    path = cache_dir() / "evaluation.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=600)) as database:
            yield Cache(database)
    except sqlite3.DatabaseError as error:
        raise HoifastError(
            f"the cache {path} cannot be used ({error}): delete it, or set HOIFAST_CACHE to another folder"
        ) from error
