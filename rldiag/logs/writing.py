"""Write episodes out, as CSV or as a TensorBoard run whose step is the episode's number."""

import re
import time
from pathlib import Path

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rldiag.evidence.run import EPISODE_PREFIX

_BREAK = "\r\n\U0010fffd"
_NOT_MEASURES = ["episode", "step", "wall_time", "iteration", "iteration_step"]


def as_csv(episodes: pd.DataFrame) -> str:
    # A cell is quoted only for the characters of the line break, so that has both until the cells are written.
    text = episodes.map(_inert).rename(columns=_inert).to_csv(index=False, lineterminator=_BREAK)
    return text.replace(_BREAK, "\n")


def _inert(cell: object) -> object:
    """A spreadsheet would run this text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def to_tensorboard(episodes: pd.DataFrame, folder: Path) -> None:
    """With several runs, each gets a folder of its own."""
    runs = episodes.groupby("run", sort=False)
    names = [re.sub(r"[^\w ()-]+", "_", str(name)) for name, _ in runs]
    for place, (name, (_, rows)) in enumerate(zip(names, runs, strict=True)):
        home = folder if len(names) == 1 else folder / (name if names.count(name) == 1 else f"{name} {place}")
        home.mkdir(parents=True, exist_ok=True)
        measures = rows.drop(columns=_NOT_MEASURES, errors="ignore").select_dtypes("number").astype(float)
        measures, now = measures.dropna(axis="columns", how="all"), time.time()
        with (home / f"events.out.tfevents.{int(now)}.rldiag").open("xb") as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            for episode, values in zip(rows.episode, measures.to_dict("records"), strict=True):
                points = [Summary.Value(tag=EPISODE_PREFIX + tag, simple_value=value) for tag, value in values.items()]
                writer.write(Event(wall_time=now, step=episode, summary=Summary(value=points)).SerializeToString())
