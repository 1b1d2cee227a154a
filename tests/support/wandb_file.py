"""Reads an offline W&B run back from its `.wandb` file, a LevelDB-style log of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _FULL, _LAST = 32768, 1, 4


class WandbFile:
    def __init__(self, folder):
        (path,) = folder.glob("wandb/offline-run-*/*.wandb")
        self.files = path.parent / "files"
        data, position, pending, self.records = path.read_bytes(), 7, b"", []
        while position + 7 <= len(data):
            if _BLOCK - position % _BLOCK < 7:
                position += _BLOCK - position % _BLOCK
                continue
            _, length, kind = struct.unpack_from("<IHB", data, position)
            pending += data[position + 7 : position + 7 + length]
            position += 7 + length
            if kind in (_FULL, _LAST):
                self.records.append(Record.FromString(pending))
                pending = b""

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.WhichOneof("record_type") == kind]

    @property
    def history(self):
        return [_values(row.item) for row in self.of("history")]

    @property
    def summary(self):
        return _values(item for summary in self.of("summary") for item in summary.update)

    @property
    def config(self):
        return _values(self.of("run")[0].config.update)

    def table(self):
        """Incremental tables are kept as one file of new rows for each time that they were logged."""
        parts = [json.loads(path.read_text()) for path in self.files.glob("media/table/**/*.json")]
        return sorted(
            (dict(zip(p["columns"], row, strict=True)) for p in parts for row in p["data"]),
            key=lambda row: row["step"],
        )


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
