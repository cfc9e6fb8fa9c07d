"""Reads the file in which the wandb package stores a run."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

BLOCK = 32768
HEADER = 7
WHOLE, LAST = 1, 4


def records_in(path: Path) -> Iterator[Any]:
    """The file is a LevelDB log: blocks of pieces, each with a checksum, a length and a kind."""
    data = path.read_bytes()
    offset, message = HEADER, b""
    while offset + HEADER <= len(data):
        if BLOCK - offset % BLOCK < HEADER:
            offset += BLOCK - offset % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        message += data[offset + HEADER : offset + HEADER + length]
        offset += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(message)
            message = b""


def as_dict(items: Any) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for item in items:
        *path, key = item.nested_key or [item.key]
        inner = result
        for name in path:
            inner = inner.setdefault(name, {})
        inner[key] = json.loads(item.value_json)
    return result


class StoredRun:
    def __init__(self, path: Path) -> None:
        records = list(records_in(path))
        self.files = path.parent / "files"
        self.info = next(record.run for record in records if record.HasField("run"))
        self.rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
        self.metrics = [record.metric for record in records if record.HasField("metric")]
        self.exit_codes = [record.exit.exit_code for record in records if record.HasField("exit")]
        self.config = as_dict(self.info.config.update)
        for record in records:
            self.config |= as_dict(record.config.update)

    def series(self, name: str) -> list[tuple[int, Any]]:
        return [(row["global_step"], row[name]) for row in self.rows if name in row]
