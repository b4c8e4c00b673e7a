"""Daily Poisson counts that every model can fit, and brute-force sandwiches for them."""

import numpy as np
import polars as pl
from scipy import linalg

import polars_cyclic as cy


def make_count_rows(subject_count=30, period_count=12, seed=0, log_shocks=0.0):
    """Return a row for each subject and unit period. Subjects change `site` halfway."""
    generator = np.random.default_rng(seed)
    subject, period = np.divmod(np.arange(subject_count * period_count), period_count)
    x, load = subject % 2, generator.standard_normal(len(subject))
    level = generator.gamma(4, 1 / 4, subject_count)[subject]
    shocks = np.broadcast_to(log_shocks, period_count)[period]
    coordinates = generator.uniform(0, 10, (2, subject_count))[:, subject]
    return pl.DataFrame(
        {
            "id": subject,
            "start": period,
            "stop": period + 1,
            "x": x,
            "load": load,
            "site": (subject + (period >= period_count / 2)) % 7,
            "east": coordinates[0],
            "north": coordinates[1],
            "count": generator.poisson(level * np.exp(0.5 + 0.4 * x + 0.2 * load + shocks)),
        }
    )


def make_history(rows):
    return cy.Cyclic(rows).intervals(id="id", start="start", stop="stop", count="count")


def compute_poisson_influences(rows, terms, *, by_period=False):
    """Return each row's influence on the coefficients of `terms`, by a Poisson regression.

    With `by_period` it has a level for each period, as the rate model does.
    """
    levels = np.eye(rows["stop"].max())[rows["start"]] if by_period else np.ones((rows.height, 1))
    x, y = np.hstack([rows.select(terms).to_numpy(), levels]), rows["count"].to_numpy()
    beta = np.zeros(x.shape[1])
    for _ in range(30):
        mean = np.exp(x @ beta)
        inverse = linalg.inv((x.T * mean) @ x)
        beta += inverse @ x.T @ (y - mean) / 2 ** (_ < 5)
    return (x * (y - mean)[:, None] @ inverse)[:, : len(terms)]


def sum_weighted_products(influences, weights):
    return influences.T @ weights @ influences


def mark_equal_pairs(values):
    return np.equal.outer(values.to_numpy(), values.to_numpy()).astype(float)


def get_covariance(fit, terms):
    return fit.covariance().filter(pl.col("term").is_in(terms)).select(terms).to_numpy()
