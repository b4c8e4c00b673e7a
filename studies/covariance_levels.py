"""Size and coverage of the default variance under shocks, trends, stopping rules and leverage.

Usage: python -m studies.covariance_levels [runs] [output_directory] [scenario ...]

The logs come from NumPy, and not from `cy.simulate`. They have two event types.
"""

import sys
from functools import partial

import numpy as np
import polars as pl
from scipy import signal

import polars_cyclic as cy
from studies.cells import (
    get_cell_path,
    mark_covered,
    mark_covered_phases,
    mark_rejections,
    print_table,
    summarise_cell,
)

CYCLE_COUNTS = 3, 5, 10, 50
SUBJECT_COUNT, FRAILTY, EFFECT = 40, 0.3, 0.4
SHOCK_SD, SHOCK_CORRELATION = 0.5, 0.7
AMPLITUDE, PEAK, WEATHER_EFFECT, STEP_EFFECT = 0.5, 0.3, 0.2, 0.3
PHASES = np.arange(4) / 4
SEASON = cy.Cosinor("time", 1)


def get_day_count(cycle_count):
    """Return the days in a cycle: 50 cycles are weeks, and fewer are years."""
    return 7 if cycle_count == 50 else 365


def get_subject_rate(cycle_count):
    """Return an untreated subject's events of one type in a cycle."""
    return 1.5 if cycle_count == 50 else 10.0


def draw_autoregression(generator, shape, correlation):
    """Return stationary AR(1) series of variance 1 along the last axis."""
    noise = generator.standard_normal(shape)
    noise[..., 0] /= np.sqrt(1 - correlation**2)
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)


def draw_log_level(generator, scenario, cycle_count):
    """Return (types, days): the log of a factor that all subjects share."""
    day_count = get_day_count(cycle_count)
    size = cycle_count * day_count
    years = np.arange(size) / 365
    if scenario == "shocks":
        common, *own = draw_autoregression(generator, (3, size), 0.9 if day_count > 7 else 0.8)
        shocks = np.sqrt(SHOCK_CORRELATION) * common + np.sqrt(1 - SHOCK_CORRELATION) * np.array(
            own
        )
        return SHOCK_SD * shocks - SHOCK_SD**2 / 2
    levels = {
        "none": np.zeros(size),
        "growth": np.log(1.1) * years,
        "walk": generator.standard_normal(size).cumsum() * 0.3 / np.sqrt(365),
        "shift": 0.5 * (years > generator.uniform(0.2, 0.8) * years[-1]),
    }
    return np.tile(levels[scenario] - levels[scenario].mean(), (2, 1))


def draw_history(generator, log_rates, cycle_count, exposure=None, event_limit=None):
    """Return a history whose subjects have the rates `exp(log_rates)` a cycle, by type and day.

    By default half the subjects are treated, and a third enter in the first half of the log.
    """
    if exposure is None:
        index = np.arange(SUBJECT_COUNT)
        start = generator.uniform(0, cycle_count / 2, SUBJECT_COUNT) * (index % 3 == 2)
        level = generator.gamma(1 / FRAILTY, FRAILTY, SUBJECT_COUNT)
        exposure = pl.DataFrame({"id": index, "x": index % 2, "start": start, "level": level})
    risk = exposure["level"].to_numpy() * np.exp(EFFECT * exposure["x"].to_numpy())
    day_length = cycle_count / log_rates.shape[1]
    counts = generator.poisson(np.exp(log_rates) * risk.sum() * day_length)
    types, days = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    subject = generator.choice(len(risk), len(days), p=risk / risk.sum())
    time = (days + generator.random(len(days))) * day_length
    events = pl.DataFrame({"id": subject, "type": types, "time": time})
    events = events.filter(time > exposure["start"].to_numpy()[subject])
    exposure = exposure.with_columns(stop=float(cycle_count))
    if event_limit:
        events = events.sort("time").filter(pl.int_range(pl.len()).over("id") < event_limit)
        stop = np.full(len(risk), float(cycle_count))
        last = events.filter(pl.int_range(pl.len()).over("id") == event_limit - 1)
        stop[last["id"].to_numpy()] = last["time"].to_numpy()
        exposure = exposure.with_columns(stop=stop)
    return events.cyclic.events(id="id", time="time", type="type", exposure=exposure)


def compute_log_season(phases, amplitude=AMPLITUDE):
    return amplitude * np.cos(2 * np.pi * (phases - PEAK))


def get_day_phases(cycle_count):
    day_count = get_day_count(cycle_count)
    return (np.arange(cycle_count * day_count) + 0.5) / day_count


def run_seasonality_tests(history, variance="auto"):
    rate = history.fit_rate("x", cycle=1, variance=variance)
    intensity = history.fit_intensity(["x", SEASON], baseline="constant", variance=variance)
    return {
        "rate": mark_rejections(rate.test_seasonality()),
        "intensity": mark_rejections(intensity.test_seasonality()),
    }


def simulate_size(scenario, cycle_count, seed):
    """Test for a season where there is none."""
    generator = np.random.default_rng([seed, cycle_count, 0])
    log_rates = np.log(get_subject_rate(cycle_count)) + draw_log_level(
        generator, scenario, cycle_count
    )
    history = draw_history(generator, log_rates, cycle_count)
    results = run_seasonality_tests(history) | {
        "find_period": mark_rejections(history.find_period([1]))
    }
    if seed % 10 == 0:
        results |= {
            f"{name}, robust": v for name, v in run_seasonality_tests(history, "robust").items()
        }
    return results


def simulate_coverage(cycle_count, seed):
    """Estimate a season under shocks, and in a second log the effects of weather and of a step."""
    generator, day_count = np.random.default_rng([seed, cycle_count, 1]), get_day_count(cycle_count)
    phases, rate = get_day_phases(cycle_count), get_subject_rate(cycle_count)
    log_rates = np.log(rate) + draw_log_level(generator, "shocks", cycle_count)
    weather = draw_autoregression(generator, len(phases), 0.7)
    is_after = phases > 0.6 * cycle_count
    # The season is constant within each day, so the truths are those of the daily steps.
    season = np.exp(compute_log_season(phases[:day_count]))
    history = draw_history(generator, log_rates + compute_log_season(phases), cycle_count)
    fit, half = history.fit_rate("x", cycle=1), day_count // 2
    truths = rate * np.tile([season[:half].sum(), season.sum()], 2) / day_count
    at = (np.floor(PHASES * day_count) + 0.5) / day_count
    results = {
        "baseline": mark_covered(fit.baseline([half / day_count, 1.0]), truths),
        "curve": mark_covered(fit.curve(at=at), rate * np.tile(np.exp(compute_log_season(at)), 2)),
        "peak": mark_covered_phases(fit.peaks().filter(quantity="peak"), PEAK),
    }
    log_rates += compute_log_season(phases) + WEATHER_EFFECT * weather + STEP_EFFECT * is_after
    table = pl.DataFrame({"day": phases - phases[0], "weather": weather, "after": 1.0 * is_after})
    history = draw_history(generator, log_rates, cycle_count).with_time_covariates(
        table, time="day", max_gap=2 / day_count
    )
    terms = ["x", "weather", "after"]
    fit = history.fit_intensity([*terms, SEASON], baseline="constant")
    curve = np.exp(np.tile(compute_log_season(at, AMPLITUDE * np.sinc(1 / day_count)), 2))
    results |= {
        "intensity curve": mark_covered(fit.curve(at=at), curve),
        "intensity peak": mark_covered_phases(fit.peaks().filter(quantity="peak"), PEAK),
    }
    for name, model in (("intensity", fit), ("rate", history.fit_rate(terms, cycle=1))):
        table = model.coefficients()
        results[f"{name} weather"] = mark_covered(table.filter(term="weather"), WEATHER_EFFECT)
        results[f"{name} step"] = mark_covered(table.filter(term="after"), STEP_EFFECT)
    return results


def simulate_cost(cycle_count, seed):
    """Compare the default with the plain sandwich on a log that has a weak season and no shocks."""
    generator, rate = np.random.default_rng([seed, cycle_count, 2]), get_subject_rate(cycle_count)
    amplitude = np.sqrt(12 / (rate * cycle_count * SUBJECT_COUNT))
    log_rates = np.log(rate) + np.tile(
        compute_log_season(get_day_phases(cycle_count), amplitude), (2, 1)
    )
    index = np.arange(200)
    exposure = pl.DataFrame(
        {
            "id": index,
            "x": index % 2,
            "start": generator.uniform(0, cycle_count / 2, 200) * (index % 3 == 2),
            "level": generator.gamma(1 / FRAILTY, FRAILTY, 200) * SUBJECT_COUNT / 200,
        }
    )
    history, results, widths = draw_history(generator, log_rates, cycle_count, exposure), {}, {}
    for variance in ("auto", "robust"):
        fit = history.fit_rate("x", cycle=1, variance=variance)
        intensity = history.fit_intensity(["x", SEASON], baseline="constant", variance=variance)
        tables = {"baseline": fit.baseline([1.0]), "curve": intensity.curve(at=PHASES)}
        widths[variance] = {
            name: np.log(table["conf_high"] / table["conf_low"]) for name, table in tables.items()
        }
        results[f"rate {variance} power"] = mark_rejections(fit.test_seasonality())
        results[f"intensity {variance} power"] = mark_rejections(intensity.test_seasonality())
    for name, width in widths["auto"].items():
        results[f"{name} widening"] = (width / widths["robust"][name] - 1).to_numpy()
    return results


def simulate_stopping(event_limit, cycle_count, seed):
    """Test a constant rate where each subject's follow-up ends at its `event_limit`-th event."""
    generator, index = np.random.default_rng([seed, cycle_count, 3]), np.arange(400)
    start = generator.uniform(0, cycle_count / 2, len(index)) * (index % 3 == 2)
    exposure = pl.DataFrame({"id": index, "x": index % 2, "start": start, "level": 1.0})
    log_rates = np.full((2, 1), np.log(event_limit / cycle_count))
    fit = draw_history(generator, log_rates, cycle_count, exposure, event_limit).fit_rate(
        "x", cycle=1
    )
    return {
        "seasonality": mark_rejections(fit.test_seasonality()),
        "periodicity": mark_rejections(fit.test_periodicity()),
    }


def simulate_leverage(design, frailty, seed):
    """Estimate the effect of x with 3 of 200 treated, or with one of 60 clusters 40% of the log."""
    generator, count = np.random.default_rng([seed, 4]), 200 if design == "3 of 200" else 60
    index = np.arange(count)
    level = generator.gamma(1 / frailty, frailty, count) if frailty else np.ones(count)
    size = np.where((index == 0) & (design == "40%"), 2 / 3 * (count - 1), 1)
    exposure = pl.DataFrame(
        {
            "id": index,
            "x": (index < 3 if design == "3 of 200" else index % 2).astype(int),
            "start": generator.uniform(0, 1, count) * (index % 3 == 2),
            "level": level * size,
            "size": size,
        }
    )
    history = draw_history(generator, np.full((2, 1), np.log(3.0)), 3, exposure)
    offset = pl.col("size").log()
    fits = {
        "rate": history.fit_rate("x", cycle=1, offset=offset),
        "intensity": history.fit_intensity("x", baseline="constant", offset=offset),
    }
    if seed % 10 == 0:
        fits["rate, robust"] = history.fit_rate("x", cycle=1, offset=offset, variance="robust")
    return {name: mark_covered(fit.coefficients(), EFFECT) for name, fit in fits.items()}


SCENARIOS = {
    **{
        name: (["cycles"], partial(simulate_size, name), [(count,) for count in CYCLE_COUNTS])
        for name in ("none", "shocks", "growth", "walk", "shift")
    },
    "coverage": (["cycles"], simulate_coverage, [(count,) for count in CYCLE_COUNTS]),
    "cost": (["cycles"], simulate_cost, [(count,) for count in CYCLE_COUNTS]),
    "stopping": (
        ["events", "cycles"],
        simulate_stopping,
        [(limit, count) for limit in (1, 3) for count in CYCLE_COUNTS],
    ),
    "leverage": (
        ["design", "frailty"],
        simulate_leverage,
        [(design, frailty) for design in ("3 of 200", "40%") for frailty in (0, 0.5)],
    ),
}


def main(run_count=1000, output_directory=None, *scenarios):
    for scenario in scenarios or SCENARIOS:
        key_names, simulate, keys = SCENARIOS[scenario]
        summaries = {
            key: summarise_cell(
                partial(simulate, *key),
                int(run_count),
                get_cell_path(output_directory, scenario, *key),
            )
            for key in keys
        }
        print(f"\n{scenario}")
        print_table(key_names, summaries, list(summaries[keys[0]]))
        sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
