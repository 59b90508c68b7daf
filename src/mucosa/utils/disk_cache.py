"""A bounded key-value store in the user's cache directory, whose failures only cause misses."""

from __future__ import annotations

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_TIMEOUT_S = 2
_WRITE_BATCH_SIZE = 2048
_CORRUPTION_ERRORS = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def get_cache_directory() -> Path:
    configured = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification ignores a relative path, which could otherwise lie in a data directory.
    return (configured if configured.is_absolute() else Path.home() / ".cache") / "mucosa"


class DiskCache:
    """Keeps the `max_entry_count` entries that were written last, readable by the user alone."""

    def __init__(self, name: str, max_entry_count: int) -> None:
        self._max_entry_count = max_entry_count
        self._pending: list[tuple[bytes, bytes]] = []
        self._connection: sqlite3.Connection | None = None
        self._path: Path | None = None
        with self._disable_on_error():
            self._path = get_cache_directory() / f"{name}.sqlite"
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.parent.chmod(0o700)  # raises if another user owns it
            self._path.touch(mode=0o600)
            self._connection = sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_S, check_same_thread=False)
            self._connection.execute("PRAGMA synchronous = OFF")
            self._connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, value BLOB)")

    def get(self, key: bytes) -> bytes | None:
        if self._connection:
            with self._disable_on_error():
                query = "SELECT CAST(value AS BLOB) FROM entries WHERE key = ?"
                for (entry,) in self._connection.execute(query, (key,)).fetchall():
                    if entry and entry[:4] == _compute_checksum(key, entry[4:]):
                        return entry[4:]
        return None

    def put(self, key: bytes, value: bytes) -> None:
        self._pending.append((key, _compute_checksum(key, value) + value))
        if len(self._pending) >= _WRITE_BATCH_SIZE:
            self._flush()

    def close(self) -> None:
        self._flush()
        self._disconnect()

    def _flush(self) -> None:
        entries, self._pending = self._pending, []
        if entries and self._connection:
            with self._disable_on_error(), self._connection as transaction:
                transaction.executemany("REPLACE INTO entries VALUES (?, ?)", entries)
                eviction = "DELETE FROM entries WHERE rowid <= (SELECT MAX(rowid) FROM entries) - ?"
                transaction.execute(eviction, (self._max_entry_count,))

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        """Stop using the cache after any failure, and delete a corrupt file so that it is rebuilt."""
        try:
            yield
        except (OSError, RuntimeError, sqlite3.Error) as error:  # RuntimeError: there is no home directory
            self._disconnect()
            if self._path and (getattr(error, "sqlite_errorcode", 0) & 0xFF) in _CORRUPTION_ERRORS:
                with suppress(OSError):
                    self._path.unlink()


def _compute_checksum(key: bytes, value: bytes) -> bytes:
    return zlib.crc32(key + value).to_bytes(4)
