"""The fits behind the version 1 fixtures, and the calls whose results are stored with them.

Release 0.1.0 wrote `version_1`, in which `predict` had only what is now `method="model"`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

import polars_cyclic as cy

ZONED_START = datetime(2024, 3, 11, 6, tzinfo=ZoneInfo("Europe/Paris"))
FIRST_DAY = date(2019, 1, 1)
SQUARED = (pl.col("load") ** 2).alias("load_squared")
COMMON_CALLS = {name: (name, {}) for name in ("coefficients", "covariance", "statistics")}
SEASON_CALLS = {"curve": ("curve", {"points": 4}), "peaks": ("peaks", {})}


@dataclass(frozen=True, kw_only=True)
class Case:
    fit: Callable
    calls: dict[str, tuple[str, dict]]
    expressions: list[pl.Expr] = field(default_factory=list)
    include_subjects: bool = False


@cache
def simulate_log(time_kind, subject_count, rate=0.8, typed=False):
    options = {
        "number": {"cycle": 1.0},
        "date": {"cycle": "1y", "start": FIRST_DAY},
        "zoned": {"cycle": "1w", "start": ZONED_START},
    }[time_kind]
    log = cy.simulate(
        subject_count,
        cycles=4,
        rate={"leak": rate, "jam": rate} if typed else rate,
        effects={"coastal": 0.4, "load": 0.2},
        season=lambda phase: 1.5 + np.sin(2 * np.pi * phase),
        frailty=0.2,
        censoring=0.3,
        seed=subject_count,
        **options,
    )
    exposure = log.exposure.with_columns(
        site=pl.col("id").mod(3).replace_strict({0: "east", 1: "north", 2: "west"}),
        region=pl.col("id") % 5,
        weight=1 + pl.col("id") % 2,
        log_size=pl.col("id") % 4 / 10,
    )
    return log.events, exposure


def make_history(*arguments, **options):
    events, exposure = simulate_log(*arguments, **options)
    type_column = "type" if "type" in events.columns else None
    return events.cyclic.events(id="id", time="time", type=type_column, exposure=exposure)


def make_inspections():
    events, exposure = simulate_log("number", 20, 1.5)
    counts = events.group_by("id").len("count")
    rows = exposure.join(counts, "id", "left", maintain_order="left").fill_null(0)
    return rows.cyclic.counts(id="id", count="count")


def make_intervals():
    rows = make_history("number", 12).to_intervals().collect()
    covariates = simulate_log("number", 12)[1].select("id", "coastal")
    rows = rows.select("id", "start", "stop", "event").join(covariates, "id", maintain_order="left")
    return rows.cyclic.intervals(id="id", event="event")


@cache
def make_glm_rows():
    generator, row_count = np.random.default_rng(7), 400
    day, load = generator.integers(0, 1461, row_count), generator.normal(size=row_count)
    linear = 0.3 * load + 0.6 * np.sin(2 * np.pi * day / 365.25)
    return pl.DataFrame(
        {
            "time": [FIRST_DAY + timedelta(int(offset)) for offset in day],
            "week": day % 364 // 7 + 1,
            "load": load,
            "site": generator.choice(["east", "north", "west"], row_count),
            "region": generator.integers(0, 8, row_count),
            "weight": generator.integers(1, 3, row_count),
            "log_size": generator.random(row_count),
            "trials": np.full(row_count, 5),
            "successes": generator.binomial(5, 1 / (1 + np.exp(-linear))),
            "count": generator.poisson(np.exp(1 + linear) * generator.gamma(3, 1 / 3, row_count)),
            "response": linear + generator.normal(size=row_count),
        }
    )


def make_new_rows(start, stop):
    return pl.DataFrame(
        {
            "coastal": [0, 1],
            "load": [0.3, -1.2],
            "site": ["east", "north"],
            "log_size": [0.0, 0.2],
            "trials": [5, 8],
            "week": [3, 40],
        }
    ).with_columns(start=start, stop=stop, time=start)


def list_event_calls(start, stop, every):
    rows = make_new_rows(start, stop)
    return COMMON_CALLS | {
        "rows": ("predict", {"frame": rows, "method": "model"}),
        "totals": ("predict", {"frame": rows, "by": [], "every": every, "method": "model"}),
    }


def list_cyclic_calls(start, stop, every):
    drift = {"frame": make_new_rows(start, stop), "by": [], "drift": True, "method": "model"}
    extra = {"cycles": ("cycles", {}), "drift": ("predict", drift)}
    return list_event_calls(start, stop, every) | SEASON_CALLS | extra


NUMBER_CALLS = list_cyclic_calls(4.2, 5.5, 1.0)
DATE_CALLS = list_cyclic_calls(date(2024, 2, 10), date(2024, 4, 20), "1mo")
ZONED_CALLS = list_cyclic_calls(ZONED_START + timedelta(30), ZONED_START + timedelta(39.4), "1w")
BASELINE_CALLS = {"baseline": ("baseline", {"at": [0.25, 0.6, 1.0], "band": True})}
INTENSITY_CALLS = {"parameters": ("parameters", {}), "seasonality": ("test_seasonality", {})}
GLM_ROWS = make_new_rows(date(2024, 2, 10), date(2024, 4, 20))
GLM_CALLS = (
    COMMON_CALLS
    | SEASON_CALLS
    | {
        "rows": ("predict", {"frame": GLM_ROWS}),
        "totals": ("predict", {"frame": GLM_ROWS, "by": []}),
        "seasonality": ("test_seasonality", {}),
        "likelihood_ratio": ("test_seasonality", {"method": "lrt"}),
    }
)
CANDIDATE_CALLS = {"candidates": ("candidates", {})}

CASES = {
    "rate_robust_dates": Case(
        fit=lambda: make_history("date", 50, 0.25).fit_rate(["coastal", SQUARED], cycle="1y"),
        calls=DATE_CALLS | {"jumps": ("baseline", {})},
        expressions=[SQUARED],
    ),
    "rate_efron_types": Case(
        fit=lambda: make_history("date", 12, typed=True).fit_rate(
            ["coastal"], shared=["load"], cycle={"leak": "1y", "jam": "1q"}, ties="efron"
        ),
        calls=DATE_CALLS,
    ),
    "rate_without_cycle": Case(
        fit=lambda: make_history("number", 12).fit_rate(["site"], cycle=None, variance="robust"),
        calls=list_event_calls(1.2, 2.5, 1.0) | BASELINE_CALLS,
    ),
    "rate_listed_renewals": Case(
        fit=lambda: make_history("number", 12).fit_rate(
            [cy.RCS("load", 3)], cycle=cy.Cycle.at([0, 1, 2.1, 3, 4.1, 5, 6]), variance="model"
        ),
        calls=NUMBER_CALLS | BASELINE_CALLS,
    ),
    "rate_zoned_origin": Case(
        fit=lambda: make_history("zoned", 12).fit_rate(
            ["coastal"], cycle=cy.Cycle("1w", origin=ZONED_START), risk_sets="pooled"
        ),
        calls=ZONED_CALLS,
    ),
    "rate_weighted_bins": Case(
        fit=lambda: make_history("number", 20, 1.5).fit_rate(
            ["load"],
            cycle=1.0,
            cluster="region",
            weights="weight",
            offset="log_size",
            resolution=0.05,
        ),
        calls=NUMBER_CALLS | BASELINE_CALLS,
    ),
    "rate_intervals": Case(
        fit=lambda: make_intervals().fit_rate(["coastal"], cycle=1.0), calls=NUMBER_CALLS
    ),
    "rate_one_subject": Case(
        fit=lambda: make_history("number", 1, 6.0).fit_rate(cycle=1.0), calls=NUMBER_CALLS
    ),
    "intensity_power_law": Case(
        fit=lambda: make_history("number", 20, typed=True).fit_intensity(
            ["site", cy.Cosinor("time", 1.0, 2)], shared=[SQUARED], offset="log_size"
        ),
        calls=NUMBER_CALLS | INTENSITY_CALLS | {"ageing": ("test_ageing", {})},
        expressions=[SQUARED],
    ),
    "intensity_log_linear_zoned": Case(
        fit=lambda: make_history("zoned", 50).fit_intensity(
            ["load", cy.Steps("time", "1w", 7)], baseline="log_linear", origin=ZONED_START
        ),
        calls=ZONED_CALLS | INTENSITY_CALLS,
    ),
    "intensity_constant_aic": Case(
        fit=lambda: make_history("date", 50).fit_intensity(
            [cy.PeriodicRCS("time", "1y", "aic")], baseline="constant", variance="model"
        ),
        calls=DATE_CALLS | INTENSITY_CALLS | CANDIDATE_CALLS,
    ),
    "intensity_monthly_trend": Case(
        fit=lambda: make_history("date", 50).fit_intensity(
            [cy.PeriodicCS("time", "1mo", 3, by="site"), cy.RCS("time", 3)],
            baseline="constant",
            unit="1w",
        ),
        calls=DATE_CALLS | INTENSITY_CALLS | {"groups": ("test_groups", {})},
    ),
    "intensity_counts": Case(
        fit=lambda: make_inspections().fit_intensity(["coastal"], baseline="constant"),
        calls=list_event_calls(4.2, 5.5, 1.0) | {"parameters": ("parameters", {})},
    ),
    "glm_binomial_aic": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "successes", [SQUARED, cy.PeriodicCS("week", 52, "aic")], trials="trials"
        ),
        calls=GLM_CALLS | CANDIDATE_CALLS,
        expressions=[SQUARED],
    ),
    "glm_poisson": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "count", [cy.Cosinor("time", "1y", by="site")], family="poisson", offset="log_size"
        ),
        calls=GLM_CALLS | {"groups": ("test_groups", {})},
    ),
    "glm_negative_binomial": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "count",
            ["load", cy.Steps("time", cy.Cycle("1y", origin=date(2019, 7, 1)), 4)],
            family="negative_binomial",
            cluster="region",
        ),
        calls=GLM_CALLS,
    ),
    "glm_gaussian": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "response",
            [cy.RCS("load", [-1, 0, 1]), cy.PeriodicRCS("week", 52, [5, 15, 25, 35, 45])],
            family="gaussian",
            weights="weight",
        ),
        calls=GLM_CALLS,
    ),
    "grouped_with_failure": Case(
        fit=lambda: (
            make_glm_rows()
            .with_columns(count=pl.when(pl.col("site") == "west").then(-1).otherwise("count"))
            .cyclic.fit_glm(
                "count",
                ["load", cy.Cosinor("week", 52)],
                family="poisson",
                cluster="region",
                by="site",
            )
        ),
        calls=GLM_CALLS,
    ),
}


def convert_to_json(table):
    """Columns by name: floats as they are, and other values as text."""
    return {
        column.name: column.fill_nan(None).to_list()
        if column.dtype.is_float()
        else [str(value) for value in column]
        for column in table
    }
