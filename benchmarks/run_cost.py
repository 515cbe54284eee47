"""`rldiag run script.py` against `python script.py`, on runs of about a minute: python benchmarks/run_cost.py"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
from pairs import compare

SCRIPTS = Path(__file__).resolve().parent.parent / "tests" / "loops" / "scripts"
LENGTHENED = {"tensors_ppo.py": ("range(3)", "range(2800)"), "deque_dqn.py": ("range(400)", "range(90_000)")}


def timed(*command: str) -> float:
    start = time.perf_counter()
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *command, "pole"], check=True, capture_output=True, env=one_thread)
    return time.perf_counter() - start


@click.command()
@click.option("--pairs", default=3, help="The median is of this many pairs of runs.")
@click.option("--only", default="", help="Run only the scripts whose name holds this text.")
def main(pairs: int, only: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SCRIPTS / "arenas.py", folder)
        for name, edit in (one for one in LENGTHENED.items() if only in one[0]):
            script = Path(folder, name)
            script.write_text((SCRIPTS / name).read_text().replace(*edit))
            compare(name, partial(timed, str(script)), partial(timed, "-m", "rldiag", "run", str(script)), pairs)


if __name__ == "__main__":
    main()
