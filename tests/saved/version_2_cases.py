"""Fits with the state that format version 2 added, and the writer of its fixtures.

`python -m tests.saved.version_2_cases` writes them. Once the format is released, they are never
written again.
"""

import json
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

import polars_cyclic as cy
from tests.saved.cases import (
    CASES,
    COMMON_CALLS,
    DATE_CALLS,
    FIRST_DAY,
    GLM_CALLS,
    NUMBER_CALLS,
    Case,
    convert_to_json,
    make_glm_rows,
    make_history,
    make_new_rows,
    simulate_log,
)

VERSION_2 = Path(__file__).with_name("version_2")
DAYS = pl.date_range(FIRST_DAY, date(2024, 12, 31), "1w", eager=True)
WEATHER = pl.DataFrame({"day": DAYS, "wind": np.random.default_rng(0).normal(size=len(DAYS))})
FAIRS = [FIRST_DAY + timedelta(45 * index) for index in range(50)]
DATE_ROWS = make_new_rows(date(2024, 2, 10), date(2024, 4, 20)).with_columns(id=pl.Series([0, 999]))
NUMBER_ROWS = make_new_rows(4.2, 5.5).with_columns(id=pl.Series([0, 999]))


def list_forecast_calls(rows, **options):
    return {
        "forecast": ("predict", {"frame": rows, **options}),
        "forecast_total": ("predict", {"frame": rows, "by": [], **options}),
    }


def make_weather_history():
    return make_history("date", 50, 2.0).with_time_covariates(WEATHER, time="day")


def make_terminal_history():
    events, exposure = simulate_log("number", 43, 1.5)
    exposure = exposure.with_columns(died=pl.col("stop") < 4)
    return events.cyclic.events(id="id", time="time", exposure=exposure, terminal="died")


FRAILTY_CALLS = COMMON_CALLS | list_forecast_calls(NUMBER_ROWS) | {"frailty": ("frailty", {})}
WEATHER_CALLS = COMMON_CALLS | list_forecast_calls(DATE_ROWS, time_covariates=WEATHER)

NEW_CASES = {
    "rate_many_subjects": Case(
        fit=lambda: make_history("date", 110, 2.0).fit_rate(["coastal"], cycle="1y"),
        calls=DATE_CALLS | list_forecast_calls(DATE_ROWS),
    ),
    "rate_with_subjects": Case(
        fit=lambda: make_history("number", 20, 1.5).fit_rate(
            [cy.Factor("site", reference="north"), "load", cy.Interaction("site", "load")],
            cycle=1.0,
        ),
        calls=NUMBER_CALLS
        | list_forecast_calls(NUMBER_ROWS)
        | {"effects": ("subject_effects", {})},
        include_subjects=True,
    ),
    "rate_time_terms": Case(
        fit=lambda: make_weather_history().fit_rate(
            ["wind", cy.Holidays("time", FAIRS, after=1)], cycle="1y"
        ),
        calls=WEATHER_CALLS,
    ),
    "rate_strata": Case(
        fit=lambda: make_history("number", 20, 1.5).fit_rate(["load"], cycle=1.0, strata="site"),
        calls=COMMON_CALLS
        | list_forecast_calls(NUMBER_ROWS)
        | {"baseline": ("baseline", {"at": [0.5]})},
    ),
    "rate_event_number": Case(
        fit=lambda: make_history("number", 20, 1.5).fit_rate(
            ["load"], cycle=None, strata=cy.EventNumber(maximum=2), time_scale="since_event"
        ),
        calls=COMMON_CALLS | {"baseline": ("baseline", {"at": [0.5]})},
    ),
    "rate_frailty": Case(
        fit=lambda: make_terminal_history().fit_rate(["load"], cycle=1.0, frailty="gamma"),
        calls=FRAILTY_CALLS,
    ),
    "rate_marginal": Case(
        fit=lambda: make_terminal_history().fit_rate(["load"], cycle=None, estimand="marginal"),
        calls=COMMON_CALLS | {"baseline": ("baseline", {"at": [0.5, 3.0]})},
    ),
    "intensity_frailty": Case(
        fit=lambda: make_terminal_history().fit_intensity(["load"], frailty="gamma"),
        calls=FRAILTY_CALLS,
        include_subjects=True,
    ),
    "intensity_repair": Case(
        fit=lambda: (
            cy.simulate(43, rate=1.5, shape=2.0, effects={"load": 0.2})
            .history()
            .fit_intensity(["load"], repair="kijima1")
        ),
        calls=COMMON_CALLS | list_forecast_calls(NUMBER_ROWS) | {"parameters": ("parameters", {})},
        include_subjects=True,
    ),
    "intensity_time_terms": Case(
        fit=lambda: make_weather_history().fit_intensity(
            ["wind", cy.Holidays("time", FAIRS), cy.Steps("time", "1w", 7)], baseline="constant"
        ),
        calls=WEATHER_CALLS,
    ),
    "glm_penalised": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "count",
            [cy.PeriodicCS("time", "1y", 8, penalty="reml")],
            family="quasipoisson",
            cluster=["region", "site"],
        ),
        calls={label: call for label, call in GLM_CALLS.items() if label != "likelihood_ratio"},
    ),
    "glm_firth": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "successes", ["site", cy.Cosinor("week", 52)], trials="trials", penalty="firth"
        ),
        calls=GLM_CALLS,
    ),
    "glm_strata": Case(
        fit=lambda: make_glm_rows().cyclic.fit_glm(
            "count", ["load"], family="poisson", strata="region"
        ),
        calls=COMMON_CALLS,
    ),
}
# Between them, these hold the records that the new cases lack.
_EARLIER_NAMES = (
    "rate_efron_types",
    "rate_zoned_origin",
    "rate_listed_renewals",
    "intensity_power_law",
    "intensity_constant_aic",
    "grouped_with_failure",
)
FIXTURE_CASES = NEW_CASES | {name: CASES[name] for name in _EARLIER_NAMES}


def write_fixtures():
    VERSION_2.mkdir(exist_ok=True)
    for name, case in FIXTURE_CASES.items():
        case.fit().save(VERSION_2 / f"{name}.json", include_subjects=case.include_subjects)
        loaded = cy.load(VERSION_2 / f"{name}.json", expressions=case.expressions)
        results = {
            label: convert_to_json(getattr(loaded, method)(**options))
            for label, (method, options) in case.calls.items()
        }
        (VERSION_2 / f"{name}.expected.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    write_fixtures()
