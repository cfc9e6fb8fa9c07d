"""Reads an event file of Lockstep's with TensorBoard's own reader and its HParams plugin.

Usage: check_tensorboard.py build/bin/lockstep_tests

It needs the `tensorboard` and `pillow` packages, so it is not part of the test suite.
"""

import io
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups
from tensorboard.util.tensor_util import make_ndarray

ODD_NAME = '../a "b"\\\n\x01é\\xff'


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        sys.exit(f"{what}: read {actual!r}, but {expected!r} was written")
    print(f"{what}: ok")


def check(folder: str) -> None:
    runs = plugin_event_multiplexer.EventMultiplexer()
    runs.AddRunsFromDirectory(folder)
    runs.Reload()

    def series(plugin: str, tag: str) -> list[tuple[int, object]]:
        expect(f"plugin of {tag!r}", runs.SummaryMetadata("run", tag).plugin_data.plugin_name, plugin)
        return [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in runs.Tensors("run", tag)]

    expect("scalars after a resume", series("scalars", "loss"), [(1, 0.25), (2, -1.5)])
    expect("NaN", str(series("scalars", "nan")), "[(1, nan)]")
    expect("infinity", series("scalars", "up"), [(1, math.inf)])
    expect("text", series("text", ODD_NAME), [(4, [ODD_NAME.encode()])])

    [(step, fields)] = series("images", "samples")
    assert isinstance(fields, list)
    expect("image step and size", (step, fields[:2]), (300, [b"3", b"2"]))
    pixels = Image.open(io.BytesIO(fields[2])).tobytes()
    expect("pixels", list(pixels), [51 * i for i in range(6) for _ in range(3)])

    provider = data_provider.MultiplexerDataProvider(runs, folder)
    context = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(slice_size=9, allowed_statuses=[api_pb2.STATUS_UNKNOWN])
    [group] = list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    expect(
        "hyperparameters",
        {name: getattr(value, value.WhichOneof("kind")) for name, value in group.hparams.items()},
        {"lr": 0.001, "layers": 6, "tied": True, "limit": "Infinity", ODD_NAME: "x", "seed": str(2**63 - 1)},
    )
    expect("their metric", {m.name.tag: m.value for m in group.metric_values}["loss"], -1.5)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.argv[1], "--gtest_filter=TensorBoard.WritesEveryKindOfRecord", "--gtest_brief=1"],
            env=os.environ | {"LOCKSTEP_TENSORBOARD_FOLDER": str(Path(folder, "run"))},
            check=True,
        )
        check(folder)


if __name__ == "__main__":
    main()
