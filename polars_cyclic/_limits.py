"""Sizes past which a call is refused before it allocates. docs/limits.md lists them."""

from typing import NamedTuple

from polars_cyclic._errors import LimitError


class Limit(NamedTuple):
    description: str
    maximum: int

    def check_count(self, count: float, hint: str) -> None:
        if not count <= self.maximum:
            raise LimitError(
                f"too many {self.description}: {count:,.0f}, and the limit is {self.maximum:,}",
                hint,
            )


LEVELS = Limit("levels in a category", 1_000)
TYPES = Limit("event types", 500)
COEFFICIENTS = Limit("coefficients", 5_000)
KNOTS = Limit("knots, harmonics or steps", 400)
# With more, truncated powers are so nearly collinear that standard errors lose their digits.
SPLINE_KNOTS = Limit("knots in a spline", 60)
HOLIDAY_COLUMNS = Limit("holiday columns", 400)
CYCLES = Limit("cycles spanned", 2_000_000)
CYCLE_SHAPES = Limit("cycles times distinct cycle lengths", 25_000_000)
BASELINE_STEPS = Limit("steps of `resolution` in a baseline", 10_000_000)
GROUPS = Limit("groups to fit apart", 100_000)
TESTED_GROUPS = Limit(description="groups in test_groups", maximum=50)
FORECAST_BINS = Limit("time bins in a forecast", 10_000_000)
OUTPUT_ROWS = Limit("output rows", 200_000_000)
JACKKNIFE_CLUSTERS = Limit("clusters for a jackknife", 5_000)
SPATIAL_PAIRS = Limit("pairs of locations within `radius`", 2_000_000_000)
SEASON_PANELS = Limit("panels to integrate a season over", 400_000)
TIME_COVARIATE_ROWS = Limit("rows of time covariates", 20_000_000)
TIME_COVARIATE_PANELS = Limit("panels times keys of time covariates", 5_000_000)
STEP_VALUES = Limit("distinct values times columns of steps and time covariates", 100_000_000)
TIME_TERM_VALUES = Limit("steps times columns of the terms of time in `fit_rate`", 100_000_000)
BOOTSTRAP_EVENTS = Limit("events for a bootstrap", 5_000_000)
REPLICATES = Limit("bootstrap replicates", 1_000_000)
REPAIR_STEPS = Limit("simulated failures of one subject under `repair`", 20_000)
REPAIR_FORECAST_ROWS = Limit("rows to forecast under `repair`", 50_000)
FOLDS = Limit("folds", 100)
FOLD_FITS = Limit("folds times repeats", 100_000)
CURVE_POINTS = Limit("points on a curve", 1_000_000)
CHART_PANELS = Limit("panels in a chart", 60)
CHART_PERIODS = Limit("periods in a chart", 5_000)
