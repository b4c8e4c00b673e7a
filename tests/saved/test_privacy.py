"""Attempts to recover subjects from a saved file. Each succeeds on the exact covariance."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.sparse.csgraph import connected_components

import polars_cyclic as cy
from polars_cyclic._inference.degrees_of_freedom import SatterthwaiteInputs
from polars_cyclic._inference.satterthwaite_moments import SatterthwaiteMoments
from polars_cyclic._serialization.migrations import migrate_model
from tests.saved.helpers import save_and_load, save_to_text
from tests.saved.version_2_cases import NEW_CASES

VERSION_1 = Path(__file__).with_name("version_1")


def iter_arrays(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, pl.Series | pl.DataFrame):
        yield value.to_numpy()
    elif isinstance(value, dict | tuple):
        if isinstance(value, tuple) and all(isinstance(item, int | float | str) for item in value):
            yield np.array(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_arrays(item)


def list_array_shapes(text):
    document = json.loads(text)
    return [
        array.shape for array in iter_arrays(migrate_model(document["model"], document["version"]))
    ]


def recover_histories(covariance, coefficient_count, subject_ids):
    """Return the fraction of subjects with several events whose events are grouped exactly.

    Events are linked by the correlation of their increments, or by similar covariances with the
    coefficients. The best of several thresholds counts, which an attacker could not know.
    """
    increments = np.diff(np.diff(covariance[coefficient_count:, coefficient_count:]), axis=0)
    errors = np.sqrt(increments.diagonal())
    signatures = np.diff(covariance[:coefficient_count, coefficient_count:]) / errors
    signatures /= signatures.std(axis=1, keepdims=True)
    distances = ((signatures[:, :, None] - signatures[:, None]) ** 2).sum(axis=0)

    def group_events(labels):
        return {frozenset(np.flatnonzero(labels == label)) for label in set(labels)}

    histories = {events for events in group_events(subject_ids) if len(events) > 1}
    pairs, best = np.triu_indices(len(errors), 1), 0
    link_count = (subject_ids[:, None] == subject_ids)[pairs].sum()
    for scores in (increments / np.outer(errors, errors), -distances):
        for factor in (0.25, 0.5, 1, 1.5):
            threshold = np.sort(scores[pairs])[-int(factor * link_count)]
            labels = connected_components(scores >= threshold)[1]
            best = max(best, len(histories & group_events(labels)))
    return best / len(histories)


@pytest.mark.parametrize(
    ("subject_count", "rate", "covariate_count", "variance"),
    [
        (8, 4, 1, "robust"),
        (40, 0.7, 2, "jackknife"),
        (300, 0.5, 2, "robust"),
        (300, 0.25, 8, "robust"),
    ],
)
def test_event_histories_cannot_be_recovered(subject_count, rate, covariate_count, variance):
    effects = {f"x{index}": 0.3 for index in range(covariate_count)}
    log = cy.simulate(subject_count, rate=rate, effects=effects, seed=1)
    fit = log.history().fit_rate(list(effects), cycle=1.0, variance=variance)
    saved = save_and_load(fit)._model.cache.influences[0].matrix
    factor = fit._model.cache.influences[0].factor
    subject_ids = log.events.sort(pl.col("time") % 1)["id"].to_numpy()
    assert recover_histories(factor.T @ factor, covariate_count, subject_ids) > 0.8
    assert recover_histories(saved, covariate_count, subject_ids) < 0.1


@pytest.mark.parametrize("variance", ["auto", "robust", "jackknife"])
@pytest.mark.parametrize("cluster", [None, "site"])
def test_no_array_has_a_row_for_each_subject_or_cluster(cluster, variance):
    log = cy.simulate(43, rate={"a": 1.0, "b": 0.7}, effects={"x": 0.3, "y": 0.1}, frailty=0.3)
    exposure = log.exposure.with_columns(site=pl.col("id") % 19)
    history = log.events.cyclic.events(id="id", time="time", type="type", exposure=exposure)
    options, terms = {"cluster": cluster, "variance": variance}, ["y", cy.Cosinor("time", 1.0)]
    fits = [
        history.fit_rate(["x", "y"], cycle=1.0, **options),
        history.fit_intensity(terms, **options),
        log.events.join(exposure, "id").cyclic.fit_glm(
            pl.col("type") == "a", terms, cluster=cluster or "id", variance=variance
        ),
    ]
    for fit in fits:
        assert not {43, 19} & set().union(*list_array_shapes(save_to_text(fit)))


@pytest.mark.parametrize("name", ["rate_frailty", "intensity_frailty", "intensity_repair"])
def test_subject_arrays_are_saved_only_on_request(name):
    fit = NEW_CASES[name].fit()
    for include_subjects in (False, True):
        shapes = list_array_shapes(save_to_text(fit, include_subjects=include_subjects))
        assert any(43 in shape for shape in shapes) == include_subjects


@pytest.mark.parametrize(("name", "count"), [("rate_robust_dates", 50), ("rate_zoned_origin", 12)])
def test_version_1_file_loses_its_subjects_when_saved_again(name, count):
    path = VERSION_1 / f"{name}.json"
    assert any(shape[0] == count for shape in list_array_shapes(path.read_text()))
    assert not any(count in shape for shape in list_array_shapes(save_to_text(cy.load(path))))


@pytest.mark.parametrize(("column_count", "tolerance"), [(1, 0.02), (3, 0.2)])
def test_moments_approximate_version_1_degrees_of_freedom(column_count, tolerance):
    generator = np.random.default_rng(0)
    z = np.column_stack([np.arange(40) < 4, generator.normal(size=(40, column_count - 1))])
    expected = generator.uniform(5, 15, 40)
    centre = expected @ z / expected.sum()
    inputs = SatterthwaiteInputs(
        expected=expected,
        centre=centre,
        columns=z - centre,
        inverse_information=np.linalg.inv((z - centre).T * expected @ (z - centre)),
    )
    exact = inputs.compute_df(z, 0.3, 39)
    approximate = SatterthwaiteMoments.from_inputs(inputs, 0.3).compute_df(z, 0.3, 39)
    assert exact[0] < 5 < 20 < exact.max()
    assert np.abs(approximate / exact - 1).mean() < tolerance


def test_failed_group_keeps_its_code_and_no_rows():
    rows = pl.DataFrame({"site": ["a"] * 4 + ["b"] * 2, "y": [1, 0, 2, 5, 1, -271828]})
    fits = rows.cyclic.fit_glm("y", family="poisson", by="site")
    assert "271828" in fits.failures()["error"].item()
    assert "271828" not in save_to_text(fits)
    assert save_and_load(fits).failures().select("site", "code").rows() == [("b", "invalid_rows")]
