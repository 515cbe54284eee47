"""What `watch` costs a JAX learner, in compiling, in all and once under way: python benchmarks/jax_cost.py"""

import json
import os
import runpy
import subprocess
import sys
import time
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click
from watch_cost import in_words

PROGRAMS = Path(__file__).parents[1] / "tests" / "programs"
WAYS = ("plain", "watched")
# Each with its length in a short run and in a long one.
LEARNERS = {
    "one jit": ("jax_ppo limit=500 steps=128", "updates=200", "updates=6000"),
    "one jit, 3 seeds": ("jax_ppo limit=500 steps=128 seeds continuous", "updates=100", "updates=2000"),
    "a call for each update": ("jax_ppo limit=500 steps=128 call-by-call", "updates=200", "updates=6000"),
    "own DQN": ("jax_q", "steps=10000", "steps=70000"),
    "sbx PPO": ("with_sbx PPO", "steps=4096", "steps=32768"),
}


def train(is_watched: bool, name: str, *arguments: str) -> None:
    """Run one program, and print its CPU seconds, those that XLA spent compiling, and a checksum of its weights."""
    import jax

    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith("backend_compile_duration"))
    )
    sys.path.insert(0, str(PROGRAMS))
    sys.argv = [name, *arguments]
    with ExitStack() as stack:
        if is_watched:
            import rldiag

            stack.enter_context(rldiag.watch(live=False))
        weights = runpy.run_path(str(PROGRAMS / f"{name}.py"), run_name="__main__")["weights"]
        checksum = zlib.crc32(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(weights)))
    print(json.dumps({"whole": time.process_time(), "compiling": sum(compiling), "weights": checksum}))


def run_at_once(command: str, ways: Sequence[str] = WAYS) -> list[dict[str, float]]:
    """Run it plain and watched on one core, so that a busy machine slows both alike."""
    commands = [[sys.executable, __file__, "train", way, *command.split()] for way in ways]
    processes = [
        subprocess.Popen(one, stdout=subprocess.PIPE, env={**os.environ, "OMP_NUM_THREADS": "1"}) for one in commands
    ]
    results = [json.loads(process.communicate()[0]) for process in processes]
    assert len({result["weights"] for result in results}) == 1, "watching changed the weights"
    return results


@click.command()
@click.option("--pairs", default=3, help="Each median is of this many pairs of runs.")
@click.option("--core", default=0, help="The core that they run on.")
@click.argument("names", nargs=-1, type=click.Choice(list(LEARNERS)))
def main(pairs: int, core: int, names: tuple[str, ...]) -> None:
    """Time the learners of these NAMES, or all."""
    os.sched_setaffinity(0, {core})
    for name in names or LEARNERS:
        command, *lengths = LEARNERS[name]
        compiling, fixed, under_way = [], [], []
        for _ in range(pairs):
            (plain, watched), (long_plain, long_watched) = (run_at_once(f"{command} {length}") for length in lengths)
            alone = [run_at_once(f"{command} {lengths[0]}", [way])[0] for way in WAYS]  # XLA reports wall time.
            compiling.append(alone[1]["compiling"] / alone[0]["compiling"])
            fixed.append(watched["whole"] - plain["whole"])
            under_way.append((long_watched["whole"] - watched["whole"]) / (long_plain["whole"] - plain["whole"]))
        print(
            f"{name}: compiling {in_words(compiling, 2)}; {in_words(fixed, 1)} s on {plain['whole']:.1f} s; "
            f"then {in_words(under_way, 2)} of {long_plain['whole'] - plain['whole']:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    train(sys.argv[2] == "watched", *sys.argv[3:]) if sys.argv[1:2] == ["train"] else main()
