"""A short run of studies/rate_levels.py. The bounds allow for the noise of 80 runs."""

import numpy as np
import pytest

from studies.rate_levels import run_cell

INTERVALS = "coefficient", "baseline", "band", "curve", "peak", "mean", "forecast"
TESTS = "wald", "season", "periodicity", "constant"


@pytest.mark.parametrize("subject_count", [6, 300])
def test_default_intervals_and_tests_have_nominal_levels(subject_count):
    percentages = run_cell(subject_count, 0.5, 3, runs=80)
    assert percentages["refused"] == 0
    coverages = {name: percentages[name] for name in INTERVALS}
    assert min(coverages.values()) >= 88, coverages
    # One 95% interval covers in all 80 runs with probability 0.017, so the mean is bounded.
    assert np.mean(list(coverages.values())) <= 98, coverages
    sizes = {name: percentages[f"{name} size"] for name in TESTS}
    assert max(sizes.values()) <= 12, sizes
    assert np.mean(list(sizes.values())) >= 2, sizes
    if subject_count == 300:
        assert min(percentages[f"{name} power"] for name in TESTS) >= 60
        assert percentages["forecast width"] < 50
