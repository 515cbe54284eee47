import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from logfiles import record, rows, scalar, write
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray, make_tensor_proto
from torch.utils.tensorboard import SummaryWriter

import rldiag
from rldiag.api import read_logs
from rldiag.logs import limits, records

NAME = "events.out.tfevents.1.test"
TAGS = st.sampled_from(["a", "b", "", "train/loss", "train/lost", "récompense/報酬", "x" * 200, "\0\0\0\0"])
FORMS = st.sampled_from(["simple", "simple", "float32", "float64", "int64", "float16", "described", "vector", "text"])
STEPS = st.sampled_from([0, 1, 100, 16_380, 2**32, 2**62, -40])
BURSTS = st.tuples(st.lists(st.tuples(TAGS, FORMS), min_size=1, max_size=2), STEPS, st.sampled_from([1, 30, 60]))


def value_of(tag, form, number):
    if form == "simple":
        return Summary.Value(tag=tag, simple_value=number)
    array = {"vector": np.ones(3), "text": np.array(b"hi"), "described": np.float32(number)}.get(form)
    value = Summary.Value(
        tag=tag, tensor=make_tensor_proto(np.array(number if form != "int64" else 7, form) if array is None else array)
    )
    if form == "described":
        value.metadata.plugin_data.plugin_name = "scalars"
    return value


@given(st.lists(BURSTS, min_size=1, max_size=4), st.lists(st.floats(width=16), min_size=1, max_size=5))
def test_it_agrees_with_tensorboards_reader(tmp_path, bursts, numbers):
    written = [
        Event(
            wall_time=n / 2,
            step=step + n,
            summary=Summary(value=[value_of(*one, numbers[n % len(numbers)]) for one in values]),
        )
        for values, step, count in bursts
        for n in range(count)
    ]
    path = write(tmp_path, NAME, b"".join(record(event.SerializeToString()) for event in written))
    expected = []
    for event in LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            array = make_ndarray(value.tensor) if value.HasField("tensor") else np.array(value.simple_value)
            if array.ndim == 0 and array.dtype != object:
                expected.append((value.tag, event.step, float(array), event.wall_time))
    assert repr(rows(rldiag.load(path).scalars.astype({"step": object}), "tag", "step", "value", "wall_time")) == repr(
        expected
    )


@given(st.integers(0, 10**6), st.sampled_from([64, 500, 2**21]))
def test_a_flipped_bit_costs_one_record(tmp_path, monkeypatch, bit, block):
    monkeypatch.setattr(records, "BLOCK_BYTES", block)
    pieces = [scalar("loss", step, step) for step in range(1, 61)]
    data = bytearray(b"".join(pieces))
    place = bit // 8 % len(data)
    data[place] ^= 1 << bit % 8
    run = read_logs(write(tmp_path, NAME, bytes(data)))
    hit = place // len(pieces[0])
    assert list(run.scalars.step) == [step for step in range(1, 61) if step != hit + 1]
    assert list(run.damage.place) == [f"bytes {hit * len(pieces[0]):,} to {(hit + 1) * len(pieces[0]) - 1:,}"]
    assert rldiag.check(run).codes == {"log-damaged"}


@pytest.mark.parametrize("kept", [1, 11, 12, 30])
@pytest.mark.parametrize("more", [0, 3])
def test_a_record_cut_short_is_not_a_row(tmp_path, kept, more):
    data = scalar("a", 1, 1) + scalar("a", 2, 2)[:kept] + b"".join(scalar("a", 3 + n, 3) for n in range(more))
    with pytest.warns(UserWarning, match="cut short" if more else "half written"):
        assert list(rldiag.load(write(tmp_path, NAME, data)).scalars.step) == [1, *range(3, 3 + more)]


def test_records_inside_a_large_record_are_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 100)
    blob = record(Event(graph_def=scalar("inner", 1, 1) * 50).SerializeToString())
    assert list(rldiag.load(write(tmp_path, NAME, scalar("a", 1, 1) + blob + scalar("a", 2, 2))).scalars.tag) == [
        "a",
        "a",
    ]


def test_a_record_past_the_limit_is_named(tmp_path):
    length = (limits.RECORD_BYTES + 1).to_bytes(8, "little")
    header = length + records.masked(np.array([records.crc32c(length)], np.uint32)).tobytes()
    run = read_logs(write(tmp_path, NAME, header + scalar("a", 1, 1)))
    assert "past the limit" in run.damage.problem[0] and len(run.scalars) == 1


def test_torchs_writer_with_other_plugins(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step in range(40):
            writer.add_scalar("old", step, step)
            writer.add_scalar("new", step, step, new_style=True)
            writer.add_scalar("double", step / 3, step, new_style=True, double_precision=True)
        writer.add_histogram("weights", np.arange(9.0), 1)
        writer.add_text("note", "text", 1)
        writer.add_hparams({"lr": 1}, {}, run_name=".")
    table = rldiag.load(tmp_path).scalars.pivot(index="step", columns="tag", values="value")
    assert table.to_dict("list") == {
        "old": list(range(40)),
        "new": list(range(40)),
        "double": [n / 3 for n in range(40)],
    }
