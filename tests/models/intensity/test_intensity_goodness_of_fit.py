from datetime import date

import numpy as np
import pytest

import polars_cyclic as cy
from polars_cyclic._models.intensity import goodness_of_fit


def season(phase):
    return np.exp(0.5 * np.cos(2 * np.pi * phase))


@pytest.mark.parametrize("weights", [None, "w"])
def test_limit_distribution_matches_bootstrap(monkeypatch, weights):
    log = cy.simulate(12, cycles=1, rate=60.0, season=season, shape=1.3, seed=2)
    exposure = log.exposure.with_columns(w=np.tile([1.0, 8.0, 1.0], 4))
    history = log.events.cyclic.events(id="id", time="time", exposure=exposure)
    fit = history.fit_intensity(cy.Cosinor("time", 1.0), weights=weights, variance="model")
    bootstrap = fit.goodness_of_fit(299).row(0, named=True)
    monkeypatch.setattr(goodness_of_fit, "_LIMIT_EVENTS", 0)
    limit = fit.goodness_of_fit(9_999).row(0, named=True)
    assert limit["statistic"] == bootstrap["statistic"]
    assert 0.1 < bootstrap["p_value"] < 0.9
    assert limit["p_value"] == pytest.approx(bootstrap["p_value"], abs=0.08)


def test_large_dated_log_holds_level_and_has_power():
    log = cy.simulate(300, cycle="1mo", cycles=1, start=date(2024, 1, 1), rate=60.0, season=season)
    fits = [
        log.history().fit_intensity(terms, baseline="constant")
        for terms in (cy.Steps("time", "1mo", 31), ())
    ]
    seasonal, flat = (fit.goodness_of_fit()["p_value"].item() for fit in fits)
    assert seasonal > 0.02
    assert flat == 1 / 200
