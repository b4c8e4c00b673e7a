import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy


@pytest.fixture(scope="session")
def rows():
    """Six cycles of twelve, for eight subjects, with a response of each family."""
    generator, size = np.random.default_rng(1), 400
    t, x = generator.uniform(0, 72, size), generator.normal(size=size)
    eta = 0.3 * x + 0.8 * np.cos(2 * np.pi * (t - 4) / 12)
    trials = generator.integers(1, 9, size)
    return pl.DataFrame(
        {
            "t": t,
            "x": x,
            "g": generator.choice(["a", "b"], size),
            "id": generator.integers(0, 8, size),
            "w": generator.integers(1, 4, size),
            "o": generator.normal(0, 0.2, size),
            "n": trials,
            "flag": generator.random(size) < 1 / (1 + np.exp(-eta)),
            "binomial": generator.binomial(trials, 1 / (1 + np.exp(-eta))),
            "poisson": generator.poisson(np.exp(1 + eta)),
            "negative_binomial": generator.poisson(np.exp(1 + eta) * generator.gamma(2, 0.5, size)),
            "gaussian": 50 + 7 * generator.normal(eta),
        }
    )


@pytest.fixture(params=["binomial", "poisson", "negative_binomial", "gaussian"])
def family(request):
    return request.param


@pytest.fixture
def fit_family(family):
    """Fit the family's own response."""

    def fit(frame, terms=("x", cy.Cosinor("t", 12)), **options):  # noqa: B008
        trials = "n" if family == "binomial" else None
        return frame.cyclic.fit_glm(family, terms, family=family, trials=trials, **options)

    return fit
