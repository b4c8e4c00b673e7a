"""What a forecast knows of one event type's history."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._prediction.dispersion import Dispersion
from polars_cyclic._prediction.grid import TimeGrid
from polars_cyclic._prediction.level import Level, LevelCounts
from polars_cyclic._prediction.shape import ShapeComponent
from polars_cyclic._prediction.subject_effects import SubjectPosterior, SubjectPrior
from polars_cyclic._prediction.terminal_hazard import TerminalHazard


@dataclass(frozen=True, kw_only=True, eq=False)
class CountNoise:
    """The variance of counts about their forecast, within and beyond the level's."""

    own: Dispersion
    """Independent between subjects."""
    common: Dispersion
    """Shared by all subjects."""
    mean_multiplier: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class SubjectState:
    ids: pl.Series
    observed: Array
    expected: Array
    posterior: SubjectPosterior
    panel_ids: pl.Series
    """The subjects with enough events for a shape and a variance of their own."""
    panel_shape: tuple[ShapeComponent, ...]
    panel_variance_ratios: Array


@dataclass(frozen=True, kw_only=True, eq=False)
class ForecastState:
    grid: TimeGrid
    first_bin: int
    last_tick: Any
    end_position: float
    """The end of the history, in bins from `first_bin`."""
    observed: Array
    """All subjects' events, by bin."""
    exposure: Array
    """The integral of their base rates times their multipliers, by bin."""
    gradient_centre: Array
    """The mean over events of `BaseRate.build_log_gradient`."""
    shape: tuple[ShapeComponent, ...]
    level_counts: LevelCounts
    level: Level
    noise: CountNoise
    usual_noise: CountNoise
    """The same without past outbreaks and outages, for detecting new ones."""
    prior: SubjectPrior
    subjects: SubjectState | None = None
    terminal_hazard: TerminalHazard | None = None
    exits: pl.DataFrame | None = None
    """The result of `tabulate_exits`, if there is a `terminal_hazard`."""

    @property
    def covers_cycle(self) -> bool:
        """Whether somebody was at risk throughout a stretch longer than a cycle."""
        # A skipped clock hour is a run of at most four empty bins.
        is_exposed = np.convolve(
            self.exposure > 0, np.ones(5 if self.grid.axis.time_zone else 1), "same"
        )
        gaps = np.flatnonzero(np.pad(is_exposed == 0, 1, constant_values=True))
        cycle = self.grid.cycle
        return bool(
            cycle and not cycle.renewals and np.diff(gaps).max() > 1.1 * self.grid.cycle_bins + 3
        )

    def to_block_times(self, positions: Array) -> Array:
        """Return positions from `first_bin` as blocks from the end of the history."""
        return np.asarray((positions - self.end_position) / self.grid.block_bins)
