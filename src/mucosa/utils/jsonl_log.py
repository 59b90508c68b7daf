"""An append-only JSON Lines file, which keeps memory constant and lets an interrupted job resume."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

type Record = dict[str, Any]


class JsonlLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._count = complete_size = 0
        with path.open("a+b") as stream:
            stream.seek(0)
            for line in stream:
                if line.endswith(b"\n"):
                    self._count += 1
                    complete_size += len(line)
            stream.truncate(complete_size)  # a killed process can leave a partial line

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        with self.path.open("rb") as stream:
            yield from map(json.loads, stream)

    def extend(self, records: Iterable[Record]) -> None:
        with self.path.open("a", buffering=1) as stream:
            for record in records:
                stream.write(json.dumps(record) + "\n")
                self._count += 1
