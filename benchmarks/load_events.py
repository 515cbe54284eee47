"""Load an event file with rldiag and with TensorBoard's EventAccumulator, each in a fresh process."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from rldiag.logs.records import masked

TAGS = [f"train/{name}" for name in ("loss", "value_loss", "entropy_loss", "approx_kl", "clip_fraction")]
TAGS += ["rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps", "eval/mean_reward", "train/learning_rate"]
READERS = {
    "rldiag": ("import rldiag, rldiag.logs.folder", "len(rldiag.load(path).scalars)"),
    "EventAccumulator": (
        "from tensorboard.backend.event_processing.event_accumulator import EventAccumulator as A",
        "sum(len(a.Scalars(t)) for a in [A(path, {'scalars': 0}).Reload()] for t in a.Tags()['scalars'])",
    ),
}
SCRIPT = """import sys, time; {0}
path, start = sys.argv[1], time.perf_counter()
print({1}, time.perf_counter() - start)"""


def write(path: Path, scalars: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, scalars, 100_000):
            parts = []
            for row, value in enumerate(rng.normal(size=100_000).tolist(), start):
                summary = Summary(value=[Summary.Value(tag=TAGS[row % 10], simple_value=value)])
                data = Event(wall_time=1.7e9 + row, step=row // 10 * 64, summary=summary).SerializeToString()
                parts += [len(data).to_bytes(8, "little"), data]
            checksums = masked(np.array([crc32c(part) for part in parts], np.uint32)).tolist()
            file.writelines(part + one.to_bytes(4, "little") for part, one in zip(parts, checksums, strict=True))


def measure(reader: str, path: Path, scalars: int) -> float:
    command = [sys.executable, "-c", SCRIPT.format(*READERS[reader]), str(path)]
    child, peak = psutil.Popen(command, stdout=subprocess.PIPE), 0
    with suppress(psutil.NoSuchProcess):
        while child.poll() is None:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.005)
    count, seconds = map(float, child.communicate()[0].split())
    assert count == scalars
    print(f"{reader:>16}: {scalars:>10,} scalars in {seconds:6.2f} s, peak memory {peak / 2**20:5.0f} MB")
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.out.tfevents.1.benchmark")
        write(path, 10**6)
        ours, theirs = measure("rldiag", path, 10**6), measure("EventAccumulator", path, 10**6)
        write(path, 10**7)
        larger = measure("rldiag", path, 10**7)
    print(f"{theirs / ours:.0f} times as fast; ten times the data takes {larger / ours:.1f} times as long")
