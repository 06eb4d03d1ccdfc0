"""The detection delays of the rows with an alarm rule, summarised over recordings and seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from shaketable.records.results import AlarmRule, Cell, Delay, DetectionDelay, Results, Row
from shaketable.records.terms import WORST_CASE


@dataclass(frozen=True)
class DelaySummary:
    """Delays in windows over the damaged recordings. Infinity means no alarm within the recording."""

    median: float
    """The upper median."""
    maximum: float
    never_count: int
    recording_count: int
    longest_silence: int

    @classmethod
    def from_seeds(cls, seeds: Sequence[Sequence[Delay]]) -> Self:
        """Summarise each recording's longest delay over the seeds."""
        lengths = sorted(max(delay.windows or math.inf for delay in delays) for delays in zip(*seeds, strict=True))
        longest_silence = max(delay.longest_silence for delays in seeds for delay in delays)
        return cls(lengths[len(lengths) // 2], lengths[-1], lengths.count(math.inf), len(lengths), longest_silence)


@dataclass(frozen=True)
class RowDelays:
    row: Row
    rule: AlarmRule
    has_warning: bool
    clean: DelaySummary
    attacked: DelaySummary
    proved: DelaySummary | None
    """None unless every seed has a proof."""

    @property
    def is_longer(self) -> bool:
        """Whether the threat lengthens any of the figures."""
        return self.attacked != self.clean

    @classmethod
    def from_cells(cls, cells: Sequence[Cell]) -> Self | None:
        """Return None unless every seed's cell has delays, since a failed seed may be worse."""
        seeds: list[tuple[DetectionDelay, ...]] = [cell.alarm.delays if cell.alarm else () for cell in cells]
        if not all(seeds) or (rule := cells[0].alarm_rule) is None:
            return None
        proved = [[delay.proved for delay in delays if delay.proved] for delays in seeds]
        return cls(
            row=cells[0].row,
            rule=rule,
            has_warning=any(cell.has_warning for cell in cells),
            clean=DelaySummary.from_seeds([[delay.clean for delay in delays] for delays in seeds]),
            attacked=DelaySummary.from_seeds([[delay.attacked for delay in delays] for delays in seeds]),
            proved=DelaySummary.from_seeds(proved) if all(proved) else None,
        )


def list_row_delays(results: Results, threat: str) -> list[RowDelays]:
    """Return the delays of every row under ``threat`` that has them."""
    cells_by_row = defaultdict(list)
    for cell in results.cells:
        if (cell.threat, cell.attack, cell.goal) == (threat, WORST_CASE, "miss-damage"):
            cells_by_row[cell.row].append(cell)
    return list(filter(None, map(RowDelays.from_cells, cells_by_row.values())))
