"""Read back what W&B's offline client recorded. It has no reader of its own."""

import json
import struct
from types import SimpleNamespace

BLOCK = 32768
WHOLE, LAST = 1, 4


def records(path):
    """A 7-byte header, then LevelDB log frames (checksum, length, kind, payload) that never cross a block."""
    from wandb.proto.wandb_internal_pb2 import Record  # here, so that the GPU tests are collected without wandb

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def wandb_sessions(run):
    """One entry for each process that logged into this run folder, oldest first."""
    sessions = []
    for path in sorted(run.glob("wandb/offline-run-*/run-*.wandb")):
        found = list(records(path))
        (header,) = (record.run for record in found if record.HasField("run"))
        history = [_values(record.history.item) for record in found if record.HasField("history")]
        sessions.append(
            SimpleNamespace(
                id=header.run_id,
                name=header.display_name,
                group=header.run_group,
                project=header.project,
                tags=list(header.tags),
                counters=[record.history.step.num for record in found if record.HasField("history")],
                config=_values(header.config.update),
                history=[row for row in history if "train/loss" in row],  # without the tables of samples
                axes={r.metric.glob_name: r.metric.step_metric for r in found if r.HasField("metric")},
                hidden={r.metric.name for r in found if r.HasField("metric") and r.metric.options.hidden},
                exit_codes=[record.exit.exit_code for record in found if record.HasField("exit")],
            )
        )
    return sessions


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
