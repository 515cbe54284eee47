"""What a set of log files holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

# The tags of single episodes, which rldiag writes and reads back.
EPISODE_PREFIX = "episode/"
EPISODES = {"run": "str", "episode": int, "step": "Int64", "reward": float, "length": "Int64"}
EVALUATIONS = {"run": "str", "evaluation": int, "step": int, "episode": int, "reward": float, "length": "Int64"}
FILES = {"file": "str", "format": "str", "records": int}
DAMAGE = {"file": "str", "place": "str", "problem": "str"}
RESTARTS = {"file": "str", "tag": "str", "from_step": int, "to_step": int, "overlaps": "str"}


@dataclass(eq=False)
class Run:
    """What `rldiag.load` read. A table is empty where the files have no such data."""

    scalars: pd.DataFrame
    episodes: pd.DataFrame
    evaluations: pd.DataFrame
    files: pd.DataFrame  # those that were read
    damage: pd.DataFrame  # what couldn't be read, and where
    restarts: pd.DataFrame  # where steps fall, or a file goes over the steps of the one that it `overlaps`
    notes: list[str]  # what the files can't give, and how to log it
    _name: str = ""  # of the path that was loaded
    # For each run's name, its folder under the path that was loaded, and the files that it came from.
    _folders: dict[str, tuple[str, ...]] = field(default_factory=dict)
    _sources: dict[str, list[str]] = field(default_factory=dict)

    def tally(self) -> dict[str, int]:
        counts = {
            "files": len(self.files),
            "runs": max(table.run.nunique() for table in (self.scalars, self.episodes, self.evaluations)),
            "scalars": len(self.scalars),
            "episodes": len(self.episodes),
            "evaluations": len(self.evaluations.drop_duplicates(["run", "evaluation"])),
        }
        return {unit: number for unit, number in counts.items() if number}

    def __repr__(self) -> str:
        counts = {**self.tally(), **({"damaged places": len(self.damage)} if len(self.damage) else {})}
        held = ", ".join(f"{unit}: {number:,}" for unit, number in counts.items())
        return "\n".join([f"<Run of {held or 'nothing'}>", *self.notes])


def table(columns: Mapping[str, object], pieces: list[pd.DataFrame]) -> pd.DataFrame:
    """Join pieces. `columns` come first, with their types, and any others follow."""
    joined = pd.concat(pieces, ignore_index=True) if pieces else pd.DataFrame()
    return joined.reindex(columns=list(dict.fromkeys([*columns, *joined.columns]))).astype(columns)
