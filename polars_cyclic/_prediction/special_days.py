"""Days that differ from their neighbours every year: fixed dates, nth weekdays and Easter."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._prediction.outliers import compute_robust_scale, stabilize_counts
from polars_cyclic._time.months import get_month_start_day, split_days

_CODES_PER_RULE, _NO_CODE = 512, 511
# Feasts that move with Easter lie within this many days of it.
_EASTER_DAYS = 60
_MIN_Z_SCORE = 4.5
_MIN_WINDOW_DAYS, _MIN_WINDOW_EVENTS = 21, 30


@dataclass(frozen=True, kw_only=True, eq=False)
class SpecialDays:
    codes: Array
    """Sorted codes of `compute_day_codes`."""
    is_quiet_weekday: Array
    """Seven flags from Thursday. A holiday changes a weekend less than a working day."""

    @property
    def class_count(self) -> int:
        return 2 * len(self.codes) + 1

    def classify_days(self, days: Array) -> Array:
        """Return 0 for an ordinary day, and two classes for each code: working and quiet days."""
        classes = np.zeros(len(days), np.intp)
        for day_codes in compute_day_codes(days)[::-1] if len(self.codes) else ():
            index = self.codes.searchsorted(day_codes).clip(0, len(self.codes) - 1)
            is_special = self.codes[index] == day_codes
            classes[is_special] = (1 + 2 * index + self.is_quiet_weekday[days % 7])[is_special]
        return classes


def compute_day_codes(days: Array) -> list[Array]:
    """Return each day's code under four rules, in order of precedence.

    They are the date, the days since Easter, the nth weekday of the month, and the last such
    weekday.
    """
    months, day_index, lengths = split_days(days)
    days_left = lengths - day_index - 1
    month_weekday = (months % 12 * 7 + days % 7) * 5
    since_easter = days - _compute_easter_days(months // 12 + 1970)
    rules = [
        months % 12 * 31 + day_index,
        np.where(np.abs(since_easter) <= _EASTER_DAYS, since_easter + _EASTER_DAYS, _NO_CODE),
        month_weekday + day_index // 7,
        np.where(days_left < 7, month_weekday, _NO_CODE),
    ]
    return [codes + index * _CODES_PER_RULE for index, codes in enumerate(rules)]


def _compute_easter_days(years: Array) -> Array:
    """Return Western Easter Sunday as days since 1970, by Gauss's rule for the full moon."""
    century, golden = years // 100, years % 19
    moon = (19 * golden + 15 + century - century // 4 - (8 * century + 13) // 25) % 30
    moon -= (moon == 29) | ((moon == 28) & (golden > 10))
    full_moon = get_month_start_day((years - 1970) * 12 + 2) + 20 + moon
    return np.asarray(full_moon + 7 - (full_moon + 4) % 7)


def find_special_days(days: Array, observed: Array, expected: Array) -> SpecialDays:
    """Select the codes whose days depart from the local level in the same direction most years."""
    exposed = expected > 0
    weekday_means = divide_or_zero(
        sum_by_index(days % 7, expected, 7), sum_by_index(days % 7, exposed, 7)
    )
    local_expected = compute_local_expected(observed[None], expected[None])[0]
    residuals = (stabilize_counts(observed) - stabilize_counts(local_expected))[exposed]
    residuals /= compute_robust_scale(residuals, local_expected[exposed])
    years = split_days(days[exposed])[0] // 12
    years -= years[0]
    day_codes = np.array(compute_day_codes(days[exposed]))
    # Each rule claims its days in order of evidence, so that a moving holiday does not also
    # count for the dates that it falls on.
    table = np.full((4 * _CODES_PER_RULE, years[-1] + 1), np.nan)
    table[day_codes, years] = residuals
    table[_NO_CODE::_CODES_PER_RULE] = np.nan
    scores = _score_codes(table)
    selected = []
    for code in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > _MIN_Z_SCORE)]:
        if _score_codes(table[code, None])[0] > _MIN_Z_SCORE:
            selected.append(code)
            is_claimed = day_codes[code // _CODES_PER_RULE] == code
            table[day_codes[:, is_claimed], years[is_claimed]] = 0
    return SpecialDays(
        codes=np.sort(np.array(selected, np.int64)),
        is_quiet_weekday=weekday_means < 0.8 * np.median(weekday_means),
    )


def _score_codes(table: Array) -> Array:
    """Return the z-score that over two thirds of each row's years reach, with one sign."""
    ordered, year_counts = np.sort(table, axis=1), np.isfinite(table).sum(axis=1)
    rows, exceptions = np.arange(len(table)), (year_counts - 1).clip(0) // 3
    low, high = ordered[rows, exceptions], ordered[rows, year_counts - 1 - exceptions]
    scores = np.maximum(low, -high) * np.sqrt(year_counts)
    return np.asarray(np.where(year_counts > 1, scores, 0))


def compute_local_expected(observed: Array, expected: Array) -> Array:
    """Scale `expected` (series, days) to the level of the nearby days, less their outliers."""
    day_count = observed.shape[1]
    events_per_day = max(float(np.median(observed.mean(axis=1))), 1e-9)
    half_width = (
        int(min(max(_MIN_WINDOW_DAYS, _MIN_WINDOW_EVENTS / events_per_day), day_count)) // 2
    )
    index = np.arange(day_count)
    low, high = np.maximum(index - half_width, 0), np.minimum(index + half_width + 1, day_count)

    def sum_windows(values: Array) -> Array:
        cumulative = np.zeros((len(values), day_count + 1))
        values.cumsum(axis=1, out=cumulative[:, 1:])
        return np.asarray(np.maximum(cumulative[:, high] - cumulative[:, low], 0))

    shares, stabilized = divide_or_zero(expected, sum_windows(expected)), stabilize_counts(observed)
    local_expected = shares * sum_windows(observed)
    for is_last in (False, False, False, True):
        centre = stabilize_counts(local_expected)
        limit = 3 * compute_robust_scale(stabilized - centre, local_expected)
        # Clipping converges from any start, and dropping then removes the outliers' last pull.
        clipped = (
            local_expected
            if is_last
            else stabilized.clip(centre - limit, centre + limit) ** 2 / 4 - 0.375
        )
        is_outlier = np.abs(stabilized - centre) > limit
        local_expected = shares * sum_windows(np.where(is_outlier, clipped, observed))
    return local_expected


def estimate_class_factors(
    classes: Array, class_count: int, observed: Array, expected: Array
) -> tuple[Array, Array]:
    """Return the factor of each series and class, and each day's factor without that day.

    A factor is shrunk towards that of both classes of its code, and that towards 1.
    """
    expected = compute_local_expected(observed, expected)
    sums = [sum_by_index(classes, values, class_count) for values in (observed, expected)]
    code_indices = (np.arange(class_count) + 1) // 2
    code_sums = [sum_by_index(code_indices, values, class_count // 2 + 1) for values in sums]
    prior_weight = 0.005 * expected.mean(axis=1, keepdims=True) + 1e-9

    def shrink_ratio(counts: list[Array], code_counts: list[Array]) -> Array:
        prior = (code_counts[0] + prior_weight) / (code_counts[1] + prior_weight)
        return np.asarray((counts[0] + prior * prior_weight) / (counts[1] + prior_weight))

    factors = shrink_ratio(sums, [values[:, code_indices] for values in code_sums])
    own = observed, expected
    held_out = shrink_ratio(
        [(values[:, classes] - day).clip(0) for values, day in zip(sums, own, strict=True)],
        [
            (values[:, code_indices[classes]] - day).clip(0)
            for values, day in zip(code_sums, own, strict=True)
        ],
    )
    factors[:, 0] = held_out[:, classes == 0] = 1
    return factors, held_out
