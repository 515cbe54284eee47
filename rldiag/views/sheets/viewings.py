"""What a policy sees in evaluation, beside what training would have shown it."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from rldiag.checks.conditions import LARGEST_MEAN_SHIFT, shifts
from rldiag.evidence.arrays import brief
from rldiag.evidence.conditions import Viewing
from rldiag.views import look
from rldiag.views.sheets.sheet import Binder, Column, Sheet

ENV, SEEN = "what the env gave", "what the policy sees"


def binder(viewings: Sequence[Viewing]) -> Binder:
    sheets = [_sheet(one) for one in viewings if one.trained is not None]
    first = next(((place,) for place, sheet in enumerate(sheets) if sheet.differences.any()), None)
    return Binder("observations", ("batch",), [(place,) for place in range(len(sheets))], sheets.__getitem__, first)


def _sheet(viewing: Viewing) -> Sheet:
    trained, shift = viewing.trained, shifts(viewing)
    assert trained is not None
    entry = int(shift.mean(axis=0).argmax())
    wrong = (shift.max(axis=1) > LARGEST_MEAN_SHIFT) & (shift[:, entry].mean() > LARGEST_MEAN_SHIFT)
    columns = [
        Column(ENV, "obs", lambda row: brief(viewing.raw[row])),
        Column(SEEN, "in training", lambda row: brief(trained[row])),
        Column(SEEN, "now", lambda row: brief(viewing.given[row]), wrong),
    ]

    def explain(row: int) -> list[str]:
        raw, then, now = (brief(array[row, entry]) for array in (viewing.raw, trained, viewing.given))
        return [
            f"On row {row}, entry {entry} of the observation is {raw}.",
            f"Training would have shown that as {then}, and evaluation shows it as {now}.",
        ]

    def draw(axes: Axes) -> None:
        axes.plot(trained[:, entry], label="training", **look.style("truth", len(trained)))
        axes.plot(
            viewing.given[:, entry], label="now", **look.style("broken" if wrong.any() else "fixed", len(trained))
        )
        axes.set_ylabel(f"entry {entry}")

    return Sheet("What the policy sees in evaluation", columns, viewing.ended, explain, draw)
