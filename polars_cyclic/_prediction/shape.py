"""A forecast's seasonal shape: the product of the patterns that the log supports."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero, mark_run_starts, sum_by_index
from polars_cyclic._prediction.grid import TimeGrid
from polars_cyclic._prediction.outliers import remove_outliers
from polars_cyclic._prediction.patterns import fit_pattern
from polars_cyclic._prediction.periods import Period, list_periods
from polars_cyclic._prediction.special_days import (
    SpecialDays,
    estimate_class_factors,
    find_special_days,
)

# Prior probabilities of no pattern: in the cycle that the user named, and in any other.
_OWN_NULL_PRIOR, _OTHER_NULL_PRIOR = 0.3, 0.95
# A run of phases is closed if open phases would be this unlikely to have no event, in nats.
_CLOSED_EVIDENCE = 25
_END_DAY_CHOICES = (0, 1, 2, 3, 5, 7, 14)


@dataclass(frozen=True, kw_only=True, eq=False)
class ShapeComponent:
    key: Period | SpecialDays
    factors: Array
    """(series, phases or day classes)."""


@dataclass(frozen=True, kw_only=True, eq=False)
class ShapeFit:
    components: tuple[ShapeComponent, ...]
    held_out: Array
    """(series, bins): the shape of each past bin, estimated without its own cycle."""
    cleaned: Array
    """(series, bins): the observed counts without outbreaks and outages."""


def evaluate_shape(components: tuple[ShapeComponent, ...], grid: TimeGrid, bins: Array) -> Array:
    """Return the multipliers of consecutive `bins`, with shape (series, bins)."""
    shape = np.ones((1, len(bins)))
    for component in components:
        shape = shape * component.factors[:, _compute_key_indices(component.key, grid, bins)]
    return shape


def _compute_key_indices(key: Period | SpecialDays, grid: TimeGrid, bins: Array) -> Array:
    if isinstance(key, Period):
        return key.locate_bins(grid, bins)[1]
    days = bins // grid.bins_per_day
    return np.asarray(key.classify_days(np.arange(days[0], days[-1] + 1))[days - days[0]])


def fit_common_shape(grid: TimeGrid, bins: Array, observed: Array, expected: Array) -> ShapeFit:
    """Find the closed phases, patterns and special days of the total, from counts by bin."""
    periods, own_period = list_periods(grid, len(bins))
    is_own = [period == own_period for period in periods]
    periods = [_align_month_end(period, grid, bins, observed, expected) for period in periods]
    closures, is_open = [], np.ones(len(bins), bool)
    for period in periods:
        phases = period.locate_bins(grid, bins)[1]
        is_closed = _find_closed_phases(phases, period.phase_count, observed, expected * is_open)
        if is_closed.any():
            closures.append(ShapeComponent(key=period, factors=1.0 - is_closed[None]))
            is_open &= ~is_closed[phases]
    expected = expected * is_open
    priors: dict[Period, float] = {}
    for period, is_own_cycle in zip(periods, is_own, strict=True):
        if coarse := _match_resolution(period, grid, bins, expected):
            priors[coarse] = _OWN_NULL_PRIOR if is_own_cycle else _OTHER_NULL_PRIOR
    backfit = _Backfit(grid, bins, observed[None], expected[None])
    short, monthly, yearly = (
        [period for period in priors if low <= period.months < high]
        for low, high in ((0, 1), (1, 12), (12, math.inf))
    )
    for period in short:
        backfit.update_component(period, priors[period])
    special_days = backfit.find_special_days() if any(p.phase_count > 300 for p in yearly) else None
    if special_days is not None and len(special_days.codes):
        # A day that stands out in every month belongs to the month's pattern.
        trial = backfit.copy()
        for period in monthly:
            trial.update_component(period, priors[period])
        if len(trial.components) > len(backfit.components):
            codes = np.intersect1d(special_days.codes, trial.find_special_days().codes)
            special_days = replace(special_days, codes=codes)
        if len(special_days.codes):
            backfit.update_component(special_days, 0)
    for period in monthly:
        backfit.update_component(period, priors[period])
    if yearly and grid.cycle_bins < (year_bins := yearly[0].compute_mean_length(grid)) / 2:
        backfit.remove_outliers(year_bins, year_bins / 48)
    backfit.remove_outliers(grid.cycle_bins, window_bins := _choose_window_bins(grid))
    if 0 < 2 * grid.bins_per_day < window_bins:
        backfit.remove_outliers(grid.cycle_bins, grid.bins_per_day)
    for period in yearly:
        backfit.update_component(period, priors[period])
    for key in list(backfit.components):
        backfit.update_component(key, priors[key] if isinstance(key, Period) else 0)
    fit = backfit.build_result()
    return replace(fit, components=(*closures, *fit.components), held_out=fit.held_out * is_open)


def fit_subject_shapes(
    common: tuple[ShapeComponent, ...],
    grid: TimeGrid,
    bins: Array,
    observed: Array,
    expected: Array,
) -> ShapeFit:
    """Estimate each subject's departure from the `common` shape, which `expected` includes."""
    backfit = _Backfit(grid, bins, observed, expected)
    backfit.remove_outliers(grid.cycle_bins, _choose_window_bins(grid))
    # A closure comes before the pattern of its period, which has the resolution to use.
    keys = {component.key: None for component in common if component.factors.all()}
    for key in keys:
        if backfit.has_evidence(key):
            backfit.update_component(key, 0.5)
    return backfit.build_result()


class _Backfit:
    """Estimates one component at a time, with the others held at their current values."""

    def __init__(self, grid: TimeGrid, bins: Array, observed: Array, expected: Array) -> None:
        self.grid, self.bins, self.observed, self.expected = grid, bins, observed, expected
        self.components: dict[Period | SpecialDays, ShapeComponent] = {}
        self._held_out: dict[Period | SpecialDays, Array] = {}

    def compute_expected(self, excluded: Period | SpecialDays | None = None) -> Array:
        expected = self.expected
        for key, multipliers in self._held_out.items():
            expected = expected if key == excluded else expected * multipliers
        return expected

    def copy(self) -> _Backfit:
        backfit = _Backfit(self.grid, self.bins, self.observed, self.expected)
        backfit.components, backfit._held_out = dict(self.components), dict(self._held_out)
        return backfit

    def find_special_days(self) -> SpecialDays:
        days, (observed, expected) = self._sum_days(self.compute_expected())
        return find_special_days(days, observed[0], expected[0])

    def _sum_days(self, expected: Array) -> tuple[Array, list[Array]]:
        """Return the days, and the observed and `expected` counts of each."""
        bin_days = self.bins // self.grid.bins_per_day
        starts = np.flatnonzero(mark_run_starts(bin_days))
        return bin_days[starts], [
            np.add.reduceat(v, starts, axis=1) for v in (self.observed, expected)
        ]

    def has_evidence(self, key: Period | SpecialDays) -> bool:
        """Screen for a pattern by Pearson's test, which is far cheaper than estimating it."""
        if self.observed.mean() > 1:
            return True  # large counts may vary less than the test assumes
        expected = self.compute_expected()
        expected = (
            expected * divide_or_zero(self.observed.sum(axis=1), expected.sum(axis=1))[:, None]
        )
        indices = _compute_key_indices(key, self.grid, self.bins)
        size = int(indices.max()) + 1
        tables = [sum_by_index(indices, values, size) for values in (self.observed, expected)]
        for part_count in {min(count, size) for count in (4, 12, size)}:
            starts = np.arange(part_count) * size // part_count
            counts, means = (np.add.reduceat(table, starts, axis=1) for table in tables)
            pearson = ((counts - means) ** 2 / (means + 1e-3)).sum(axis=1)
            df = np.maximum(np.count_nonzero(means, axis=1) - 1, 1)
            z_scores = (pearson - df) / np.sqrt(2 * df + (1 / (means + 0.1)).sum(axis=1))
            if z_scores.sum() > 3 * np.sqrt(len(df)) or z_scores.max() > 8:
                return True
        return False

    def update_component(self, key: Period | SpecialDays, null_prior: float) -> None:
        expected = self.compute_expected(key)
        if isinstance(key, SpecialDays):
            days, daily = self._sum_days(expected)
            factors, held_out = estimate_class_factors(
                key.classify_days(days), key.class_count, *daily
            )
            self._held_out[key] = held_out[:, self.bins // self.grid.bins_per_day - days[0]]
            self.components[key] = ShapeComponent(key=key, factors=factors)
            return
        cycles, phases = key.locate_bins(self.grid, self.bins)
        cells = (cycles - cycles[0]) * key.phase_count + phases
        shape = len(expected), cycles[-1] - cycles[0] + 1, key.phase_count
        observed_table, expected_table = (
            sum_by_index(cells, v, shape[1] * shape[2]).reshape(shape)
            for v in (self.observed, expected)
        )
        if np.count_nonzero(expected_table.any(axis=(0, 1))) < 2:
            return
        previous = self.components.pop(key, None)
        self._held_out.pop(key, None)
        initial = np.ones((shape[0], shape[2])) if previous is None else previous.factors
        lead = max(round(self.grid.cycle_bins / key.compute_mean_length(self.grid) / 2), 1)
        fit = fit_pattern(
            observed_table, expected_table, initial, min(lead, max(shape[1] // 4, 1)), null_prior
        )
        if null_prior == _OWN_NULL_PRIOR or fit.probability.max() > 0.5:
            self._held_out[key] = fit.held_out_factors.reshape(shape[0], -1)[:, cells]
            self.components[key] = ShapeComponent(key=key, factors=fit.factors)

    def remove_outliers(self, cycle_bins: float, window_bins: float) -> None:
        """Remove the windows that differ from their neighbours and from the other cycles."""
        grid, cycle_windows = self.grid, max(round(cycle_bins / window_bins), 1)
        # Held-out factors would carry an outbreak into the other cycles alone.
        expected = self.expected * evaluate_shape(tuple(self.components.values()), grid, self.bins)
        if window_bins == grid.bins_per_day:
            windows = self.bins // grid.bins_per_day
        else:
            windows = ((np.arange(len(self.bins)) + 0.5) * (cycle_windows / cycle_bins)).astype(
                np.intp
            )
        if np.mean(np.bincount(windows - windows[0], expected.any(axis=0)) > 0) < 0.5:
            if window_bins < grid.block_bins / 4:
                return
            # Monthly totals would move between neighbouring windows from year to year.
            windows = grid.compute_block_indices(self.bins)
            cycle_windows = max(round(cycle_bins / grid.block_bins), 1)
        self.observed = remove_outliers(
            self.observed, expected, windows - windows[0], cycle_windows
        )

    def build_result(self) -> ShapeFit:
        return ShapeFit(
            components=tuple(self.components.values()),
            held_out=divide_or_zero(self.compute_expected(), self.expected),
            cleaned=self.observed,
        )


def _choose_window_bins(grid: TimeGrid) -> float:
    """Return the length of an outlier: a quarter of a block, but whole days in a week."""
    return max(grid.block_bins / 4, min(grid.block_bins, grid.bins_per_day), 1)


def _align_month_end(
    period: Period, grid: TimeGrid, bins: Array, observed: Array, expected: Array
) -> Period:
    """Choose how many days to count from the month's end, by the Poisson likelihood."""
    if not period.months:
        return period
    days = bins // grid.bins_per_day
    is_first = mark_run_starts(days)
    counts, exposure = (np.add.reduceat(v, np.flatnonzero(is_first)) for v in (observed, expected))
    log_likelihoods = []
    for end_days in _END_DAY_CHOICES:
        month = Period(months=1, phase_count=31, end_days=end_days)
        slots = month.locate_bins(grid, bins[is_first])[1]
        totals = sum_by_index(slots, counts, 31)
        rates = divide_or_zero(totals, sum_by_index(slots, exposure, 31))
        log_likelihoods.append(totals @ np.log(rates + 1e-300))
    rate = counts.sum() / exposure.sum()
    dispersion = max(
        float(np.median(divide_or_zero((counts - rate * exposure) ** 2, rate * exposure))), 1
    )
    gains = np.array(log_likelihoods) - log_likelihoods[0]
    best = int(np.argmax(gains > gains.max() - 1e-6))
    return replace(period, end_days=_END_DAY_CHOICES[best] if gains[best] > 10 * dispersion else 0)


def _find_closed_phases(phases: Array, phase_count: int, observed: Array, expected: Array) -> Array:
    """Flag the runs of phases that had no event although the open phases nearly always do."""
    bin_counts = sum_by_index(phases, expected > 0, phase_count)
    busy_counts = sum_by_index(phases, (observed > 0) & (expected > 0), phase_count)
    is_empty = busy_counts == 0
    if is_empty.all() or not is_empty.any():
        return np.zeros(phase_count, bool)
    # A beta posterior for the share of busy bins, less the event that made each phase open.
    busy = (busy_counts[~is_empty] - 1).sum() + 0.5
    idle = (bin_counts - busy_counts)[~is_empty].sum() + 0.5
    runs = np.cumsum(~is_empty) % np.count_nonzero(~is_empty)
    run_bins = sum_by_index(runs, bin_counts * is_empty, phase_count)[runs]
    evidence = special.betaln(busy, idle) - special.betaln(busy, idle + run_bins)
    return np.asarray(is_empty & (evidence > _CLOSED_EVIDENCE))


def _match_resolution(
    period: Period, grid: TimeGrid, bins: Array, expected: Array
) -> Period | None:
    """Coarsen the phases to the spacing of weekly or monthly totals; None if a cycle has one."""
    is_open, length = expected > 0, period.compute_mean_length(grid)
    open_per_cycle = is_open.mean() * length
    if open_per_cycle < 1.5:
        return None
    if not period.months or not grid.bins_per_day:
        return period
    open_days = np.unique(bins[is_open] // grid.bins_per_day)
    spacing = float(np.median(np.diff(open_days))) if len(open_days) > 1 else 1
    if spacing < 5:
        return period
    phase_count = period.months if spacing > 20 else round(length / grid.bins_per_day / spacing)
    return replace(period, phase_count=phase_count) if phase_count > 1 else None
