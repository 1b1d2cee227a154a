"""Reads an offline W&B run back from its `.wandb` file, a LevelDB-style log of protobuf records."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

from guardtrain.records.event import EVENTS_TABLE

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
        """The table of events as it was last logged, which is what W&B shows."""
        paths = [row[key] for row in self.history if (key := f"{EVENTS_TABLE}.path") in row]
        table = json.loads((self.files / paths[-1]).read_text()) if paths else {"data": []}
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
