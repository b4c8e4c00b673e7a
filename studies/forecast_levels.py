"""Accuracy and calibration of the default forecast, and error rates of `detect_anomalies`.

Usage: python studies/forecast_levels.py [RUNS [levels|subjects|anomalies]]. The logs have staggered
entry, a covariate and two event types, and are drawn by day without `cy.simulate`.
"""

import sys
from datetime import date, timedelta

import numpy as np
import polars as pl

import polars_cyclic as cy

FIRST, ORIGIN, LAST = date(2018, 1, 1), date(2024, 1, 1), date(2024, 12, 31)
DAYS = pl.date_range(FIRST, LAST, eager=True)
YEARS = np.arange(len(DAYS)) / 365.25
YEAR_INDEX, MONTH_INDEX = DAYS.dt.year().to_numpy() - FIRST.year, DAYS.dt.month().to_numpy() - 1
PAST_DAY_COUNT = (ORIGIN - FIRST).days
SEASONS = {"leak": 1 + 0.6 * np.cos(2 * np.pi * YEARS), "jam": 1 + 0.4 * np.sin(4 * np.pi * YEARS)}
LEVELS = {
    "stationary": lambda rng: np.ones(len(DAYS)),
    "cycle shocks": lambda rng: rng.gamma(1 / 0.15**2, 0.15**2, 7)[YEAR_INDEX],
    "trend": lambda rng: 1.1**YEARS,
    "random walk": lambda rng: np.exp(rng.normal(0, 0.15 / 365**0.5, len(DAYS)).cumsum()),
    "shift": lambda rng: np.where(rng.uniform(2, 5.5) < YEARS, 1.5, 1),
}


def draw_log(rng, level, multipliers, yearly_rate):
    """Return events and subjects, from each subject's multiplier in each year."""
    count = len(multipliers)
    entry = np.where(rng.random(count) < 0.5, rng.integers(0, PAST_DAY_COUNT - 365, count), 0)
    coastal = rng.integers(0, 2, count)
    subjects = pl.DataFrame({"id": np.arange(count), "coastal": coastal, "start": DAYS[entry]})
    tables = []
    for name, season in SEASONS.items():
        for year in range(7):
            days = np.flatnonzero(year == YEAR_INDEX)
            rates = (season * level)[days] * yearly_rate / 365.25
            means = multipliers[:, year] * np.exp(0.5 * coastal) * rates.sum()
            ids = np.repeat(np.arange(count), rng.poisson(means))
            day = rng.choice(days, len(ids), p=rates / rates.sum())
            table = pl.DataFrame({"id": ids, "time": DAYS[day]}).with_columns(type=pl.lit(name))
            tables.append(table.filter(day >= entry[ids]))
    return pl.concat(tables), subjects


def build_history(events, subjects, start="start", stop=ORIGIN - timedelta(days=1)):
    since = FIRST if start == "start" else start
    return cy.Cyclic(events.filter(pl.col("time").is_between(since, stop))).events(
        id="id", time="time", type="type", exposure=subjects, start=start, stop=stop
    )


def forecast_with_simple_rules(events, subjects):
    """Return the outcome by month, and forecasts that know the covariate's true effect."""
    day = (events["time"] - FIRST).dt.total_days().to_numpy()
    entry, risk = (
        (subjects["start"] - FIRST).dt.total_days(),
        np.exp(0.5 * subjects["coastal"].to_numpy()),
    )
    cells = YEAR_INDEX * 12 + MONTH_INDEX
    exposure = np.bincount(cells, np.bincount(entry, risk, len(DAYS)).cumsum()).reshape(7, 12)
    counts = np.bincount(cells[day], minlength=84).reshape(7, 12)
    average = counts[:6].sum(axis=0) / exposure[:6].sum(axis=0)
    ratios = counts[:6].sum(axis=1) / (exposure[:6] @ average)
    line = np.polyfit(np.arange(6), np.log(ratios), 1)
    weights = 0.5 ** np.arange(6)[::-1]
    rates = {
        "average cycle": average,
        "last cycle": counts[5] / exposure[5],
        "last level": average * ratios[5],
        "discounted level": average * (weights @ ratios) / weights.sum(),
        "trend line": average * np.exp(np.polyval(line, 6)),
    }
    return counts[6], {name: rate * exposure[6] for name, rate in rates.items()}


def study_level(name, run_count):
    errors, is_covered, is_year_covered, totals = {}, [], [], np.zeros(2)
    for seed in range(run_count):
        rng = np.random.default_rng([seed, 1])
        events, subjects = draw_log(rng, LEVELS[name](rng), np.ones((300, 7)), 2.0)
        fit = build_history(events, subjects).fit_rate(["coastal"], cycle="1y")
        table = fit.predict(subjects, by=[], start=ORIGIN, stop=LAST, every="1mo")
        for (event_type,), rows in table.group_by("type"):
            outcome, rules = forecast_with_simple_rules(events.filter(type=event_type), subjects)
            for rule, forecast in (rules | {"default": rows["estimate"].to_numpy()}).items():
                errors.setdefault(rule, []).append((forecast - outcome) ** 2 / outcome.mean())
            is_covered.append(pl.Series(outcome).is_between(rows["pred_low"], rows["pred_high"]))
            is_year_covered.append(
                rows["cumulative_pred_low"][-1] <= outcome.sum() <= rows["cumulative_pred_high"][-1]
            )
            totals += rows["estimate"].sum(), outcome.sum()
    scores = {rule: np.sqrt(np.mean(values)) for rule, values in errors.items()}
    default, best = scores.pop("default"), min(scores, key=scores.get)
    return {
        "level": name,
        "best rule": best,
        "error over best": default / scores[best],
        "forecast over outcome": totals[0] / totals[1],
        "monthly coverage": np.mean(is_covered),
        "yearly coverage": np.mean(is_year_covered),
    }


def draw_frailty(rng, count, persistence):
    """Return lognormal multipliers by year, with a mean of 1 and a log variance of 0.5."""
    values = rng.normal(size=(count, 7))
    for year in range(1, 7):
        values[:, year] = (
            persistence * values[:, year - 1] + (1 - persistence**2) ** 0.5 * values[:, year]
        )
    return np.exp(0.5**0.5 * values - 0.25)


def study_subjects(name, run_count):
    sums, is_covered = np.zeros((2, 2)), []
    for seed in range(run_count):
        rng = np.random.default_rng([seed, 2])
        multipliers = (
            np.repeat(rng.gamma(2, 0.5, (2000, 1)), 7, axis=1)
            if name == "constant"
            else draw_frailty(rng, 2000, 0.7)
        )
        events, subjects = draw_log(rng, 1.0, multipliers, 1.5)
        fit = build_history(events, subjects).fit_rate(["coastal"], cycle="1y")
        outcomes = events.filter(pl.col("time") >= ORIGIN, type="leak")["id"].to_numpy()
        outcomes = np.bincount(outcomes, minlength=2000)
        effects = fit.subject_effects().filter(type="leak")
        deciles = subjects.with_columns(decile=(effects["estimate"].rank("ordinal") - 1) // 200)
        table = fit.predict(deciles, by="decile", start=ORIGIN, stop=LAST).filter(type="leak")
        observed = np.bincount(deciles["decile"], outcomes)
        sums += observed[[0, -1]], table["estimate"].to_numpy()[[0, -1]]
        is_covered.append(pl.Series(observed).is_between(table["pred_low"], table["pred_high"]))
    lowest, highest = sums[0] / sums[1]
    return {
        "frailty": name,
        "lowest decile": lowest,
        "highest decile": highest,
        "decile coverage": np.mean(is_covered),
    }


def study_anomalies(name, run_count):
    """Test the days of a quarter, of which four have three times their usual events."""
    false_shares, powers, stop = [], [], ORIGIN + timedelta(days=90)
    for seed in range(run_count):
        rng, level = np.random.default_rng([seed, 3]), np.ones(len(DAYS))
        if name == "daily shocks":
            level = rng.lognormal(-0.02, 0.2, len(DAYS))
        for first in rng.integers(0, PAST_DAY_COUNT - 30, 4 * (name == "past outbreaks")):
            level[first : first + 21] *= 4
        changed = PAST_DAY_COUNT + rng.choice(91, 4 * (name != "no anomaly"), replace=False)
        level[changed] *= 3
        events, subjects = draw_log(rng, level, np.ones((300, 7)), 20.0)
        fit = build_history(events, subjects).fit_rate(["coastal"], cycle="1y")
        table = fit.detect_anomalies(build_history(events, subjects, ORIGIN, stop))
        is_changed = table["period"].is_in(DAYS[changed].implode())
        false_shares.append(
            (table["is_anomaly"] & ~is_changed).sum() / max(table["is_anomaly"].sum(), 1)
        )
        powers.append(table["is_anomaly"].filter(is_changed).mean())
    power = None if name == "no anomaly" else np.mean(powers)
    return {"log": name, "false discovery rate": np.mean(false_shares), "power": power}


STUDIES = {
    "levels": (study_level, list(LEVELS)),
    "subjects": (study_subjects, ["constant", "drifting"]),
    "anomalies": (study_anomalies, ["no anomaly", "Poisson", "daily shocks", "past outbreaks"]),
}

if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 200
    for study, cases in map(STUDIES.get, sys.argv[2:] or STUDIES):
        with pl.Config(
            tbl_formatting="MARKDOWN",
            tbl_hide_column_data_types=True,
            float_precision=3,
            tbl_width_chars=200,
        ):
            print(pl.DataFrame([study(case, runs) for case in cases]), flush=True)
