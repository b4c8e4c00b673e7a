import math
from datetime import date, timedelta

import numpy as np
import pytest

import polars_cyclic as cy
from polars_cyclic._inference.peaks import PeakQuantity, build_peaks_frame, find_peaks
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.resolved_cycle import resolve_cycle

Z = 1.959963984540054


def build_harmonic_curve(coefficients):
    def evaluate_curve(phases):
        angles = 2 * np.pi * np.outer(phases, np.arange(len(coefficients)) // 2 + 1)
        columns = np.where(np.arange(len(coefficients)) % 2, np.sin(angles), np.cos(angles))
        return columns @ coefficients, columns

    return evaluate_curve


def find_harmonic_peaks(coefficients, error):
    covariance = np.eye(len(coefficients)) * error**2
    return find_peaks(
        build_harmonic_curve(np.array(coefficients, float)), covariance, math.inf, 0.95
    )


def is_covered(quantity, truth):
    return (truth - quantity.conf_low) % 1 <= (
        quantity.conf_high - quantity.conf_low
    ) % 1 or quantity.conf_high - quantity.conf_low == 1


def test_single_harmonic_peak_has_wrapped_fieller_interval():
    peak, trough, amplitude = find_harmonic_peaks([2, 0], 0.5)
    half_width = math.asin(Z * 0.5 / 2) / (2 * np.pi)
    assert peak.get_values() == pytest.approx(
        (0, 0.25 / (2 * np.pi), 1 - half_width, half_width), abs=1e-6
    )
    assert trough.estimate == pytest.approx(0.5)
    assert amplitude.get_values()[:2] == pytest.approx((2, 0.5))


def test_errors_match_finite_differences():
    centre = np.array([1, 0.4, -0.3, 0.5])
    differences = [
        [
            a.estimate - b.estimate
            for a, b in zip(
                find_harmonic_peaks(up, 0.1), find_harmonic_peaks(down, 0.1), strict=True
            )
        ]
        for up, down in zip(centre + 1e-3 * np.eye(4), centre - 1e-3 * np.eye(4), strict=True)
    ]
    expected = np.linalg.norm(differences, axis=0) / 2e-3 * 0.1
    assert [quantity.std_error for quantity in find_harmonic_peaks(centre, 0.1)] == pytest.approx(
        expected, rel=1e-4
    )


def test_peak_interval_is_whole_cycle_if_constant_is_not_rejected():
    peak, _, amplitude = find_harmonic_peaks([1, 0], 1)
    assert (peak.conf_low, peak.conf_high, amplitude.conf_low) == (0, 1, 0)
    table = build_peaks_frame([peak], resolve_cycle(cy.Cycle("1w"), TimeAxis(time_kind="date")))
    assert table.select("conf_low", "conf_high", "when_low").row(0) == (0, 7, "any time")


def test_amplitude_lower_bound_decreases_with_df():
    many, few = (
        find_peaks(build_harmonic_curve(np.array([6.0, 0, 0, 0])), np.eye(4), df, 0.95)[2]
        for df in (500, 5)
    )
    assert many.conf_low > few.conf_low == 0


def test_twin_peaks_are_both_in_the_interval():
    peak = find_harmonic_peaks([0.01, 0, 1, 0], 0.05)[0]
    assert is_covered(peak, 0)
    assert is_covered(peak, 0.5)
    assert is_covered(peak, 0.25) != is_covered(peak, 0.75)


@pytest.mark.parametrize("size", [1, 3])
def test_intervals_have_nominal_coverage_for_weak_seasons(size):
    draws = np.random.default_rng(0).normal([size, 0, 0, 0], 1, (300, 4))
    results = [find_harmonic_peaks(draw, 1) for draw in draws]
    assert np.mean([is_covered(peak, 0) for peak, _, _ in results]) >= 0.92
    assert np.mean([a.conf_low <= size <= a.conf_high for _, _, a in results]) >= 0.92


def test_step_peak_is_midpoint_and_interval_spans_unrejected_steps():
    def evaluate_curve(phases):
        columns = np.eye(4)[(phases * 4).astype(int) % 4]
        return columns @ [3, 0, 1, 2.9], columns

    peak, trough, amplitude = find_peaks(evaluate_curve, np.eye(4) * 0.01, math.inf, 0.95, steps=4)
    assert (peak.estimate, peak.conf_low, peak.conf_high) == (0.125, 0.75, 0.25)
    assert (trough.estimate, trough.conf_low, trough.conf_high) == (0.375, 0.25, 0.5)
    assert amplitude.estimate == 1.5


@pytest.mark.parametrize(
    ("cycle", "kind", "expected"),
    [
        (cy.Cycle(52, origin=1), "number", (13, None, 13, "14")),
        (cy.Cycle("1d"), "datetime", (6, "hours", timedelta(hours=6), "06:00")),
        (cy.Cycle("1w"), "datetime", (1.75, "days", timedelta(hours=42), "Tue 18:00")),
        (cy.Cycle("2w"), "duration", (3.5, "days", timedelta(hours=84), "day 4 12:00")),
        (
            cy.Cycle("1y", origin=date(2020, 7, 1)),
            "date",
            (91.310625, "days", timedelta(days=91.310625), "30 Sep"),
        ),
    ],
)
def test_peak_time_is_formatted_in_the_unit_of_the_cycle(cycle, kind, expected):
    table = build_peaks_frame(
        [PeakQuantity(name="peak", is_time=True, estimate=0.25)],
        resolve_cycle(cycle, TimeAxis(time_kind=kind)),
    )
    assert table.select("estimate", "unit", "gap", "when").row(0) == expected
