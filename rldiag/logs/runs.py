"""Sort the curves of many files into runs: the same values merge, files that follow each other join."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

import pandas as pd

from rldiag.logs import axes, duplicates, events
from rldiag.logs.contents import Curves, Track, joined

# Two runs with one seed agree in all but their timings, so the best of several duplicates is taken.
MIN_AGREEMENT = 0.8


@dataclass
class Strand:
    """One run's curves."""

    folder: PurePosixPath
    name: str  # its own, if an export gave one
    pieces: list[Curves] = field(default_factory=list)
    spans: dict[str, axes.Spans] = field(default_factory=dict)  # by format
    files: list[str] = field(default_factory=list)
    episodes: pd.DataFrame | None = None

    @property
    def curves(self) -> Curves:
        self.pieces = [joined(self.pieces)]
        return self.pieces[0]

    def overlap(self, spans: axes.Spans, format: str | None = None) -> axes.Fall | None:
        falls = (axes.overlap(own, spans) for kind, own in self.spans.items() if format in (None, kind))
        return next(filter(None, falls), None)


class Sorter:
    """Give it files in order of precedence and, within a format, of time."""

    def __init__(self) -> None:
        self.strands: list[Strand] = []
        self.restarts: list[tuple[str, str, int, int, str]] = []

    def add(self, file: PurePosixPath, format: str, tracks: list[Track]) -> None:
        last: dict[str, axes.Spans] = {}
        for track in tracks:
            pieces, falls = axes.split(track.curves)
            for place, curves in enumerate(filter(len, pieces)):
                spans = axes.spans(curves)
                if not place and (fall := axes.overlap(last.get(track.name, {}), spans)):
                    falls.insert(0, fall)
                last[track.name] = spans
                strand = self._duplicate(file, format, curves, spans) or self._continued(
                    file, track.name, curves, spans
                )
                strand.spans[format] = axes.extended(strand.spans.get(format, {}), spans)
                strand.files.append(str(file))
                if not place and track.episodes is not None:
                    strand.episodes = _with_new_iterations(strand.episodes, track.episodes)
            self.restarts += [(str(file), fall.tag, fall.from_step, fall.to_step, "") for fall in falls]

    def _duplicate(self, file: PurePosixPath, format: str, curves: Curves, spans: axes.Spans) -> Strand | None:
        candidates = [
            (strand, duplicates.pair_up(strand.curves, curves))
            for strand in self.strands
            if strand.folder.is_relative_to(file.parent) and set(strand.spans) != {format}
            if not strand.overlap(spans, format)
        ]
        strand, pairs = max(
            candidates, key=lambda candidate: (candidate[1].agreement, len(candidate[1].first)), default=(None, None)
        )
        if strand is None or pairs is None or pairs.agreement < MIN_AGREEMENT:
            return None
        strand.pieces = [
            duplicates.merged(strand.curves, curves, pairs, narrowed=set(strand.spans) - {format} == {events.FORMAT})
        ]
        return strand

    def _continued(self, file: PurePosixPath, name: str, curves: Curves, spans: axes.Spans) -> Strand:
        neighbours = [strand for strand in self.strands if (strand.folder, strand.name) == (file.parent, name)]
        # What follows a restart follows the newest run, however far an older one had got.
        fall = neighbours[-1].overlap(spans) if neighbours else None
        if fall and not name and neighbours[-1].files[-1] != str(file):
            self.restarts.append((str(file), fall.tag, fall.from_step, fall.to_step, neighbours[-1].files[-1]))
        if fall or not neighbours:
            neighbours.append(Strand(file.parent, name))
            self.strands.append(neighbours[-1])
        neighbours[-1].pieces.append(curves)
        return neighbours[-1]


def _with_new_iterations(known: pd.DataFrame | None, more: pd.DataFrame) -> pd.DataFrame:
    if known is None:
        return more
    missing = more[~more.iteration.isin(known.iteration)]
    return pd.concat([known, missing]).sort_values("iteration", kind="stable") if len(missing) else known
