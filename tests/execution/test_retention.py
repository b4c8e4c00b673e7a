"""The summaries of an in-memory fit share one read, and fits do not accumulate memory."""

import gc
import io
import pickle
import weakref

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._data import retention
from polars_cyclic._data.source import EventReader
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator

LOG = cy.simulate(60, cycles=3, rate=4.0, effects={"x": 0.5}, frailty=0.2, entry=0.3)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(name)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def run_job(fit):
    repr(fit)
    tables = [fit.curve(points=5), fit.test_seasonality(), fit.baseline()]
    for method in ("forecast", "model"):
        tables.append(fit.predict(LOG.exposure, by="x", start=3.1, stop=3.9, method=method))
    fit.save(io.BytesIO())
    return tables


def fit_log(**options):
    return LOG.history().fit_rate("x", cycle=1, **options)


def test_whole_job_reads_and_folds_the_log_once(monkeypatch):
    reads = count_calls(monkeypatch, EventReader, "read_blocks")
    estimators = count_calls(monkeypatch, BaselineEstimator, "__init__")
    run_job(fit_log())
    assert (len(reads), len(estimators)) == (1, 1)


@pytest.mark.parametrize("options", [{}, {"ties": "efron", "variance": "jackknife"}])
def test_results_do_not_depend_on_retention(monkeypatch, options):
    retained, unpickled = (
        run_job(fit_log(**options)),
        pickle.loads(pickle.dumps(fit_log(**options))),
    )
    monkeypatch.setattr(retention, "MAX_RETAINED_BYTES", 0)
    for fit in (fit_log(**options), unpickled):
        for table, expected in zip(run_job(fit), retained, strict=True):
            assert_frame_equal(table, expected, rel_tol=1e-9)


def test_retained_rows_do_not_share_memory_with_the_source():
    times = LOG.events["time"].to_numpy().copy()
    events = LOG.events.with_columns(time=pl.Series(times))
    fit = events.cyclic.events(id="id", time="time", exposure=LOG.exposure).fit_rate("x", cycle=1)
    times *= 0.9
    assert_frame_equal(fit.baseline(), fit_log().baseline())


def test_groups_are_fitted_in_several_batches_under_a_small_budget(monkeypatch):
    exposure = LOG.exposure.with_columns(site=pl.col("id") % 6, z=pl.col("id").sin())
    history = LOG.events.cyclic.events(id="id", time="time", exposure=exposure)
    expected = history.fit_rate("z", cycle=1, by="site").coefficients()
    reads = count_calls(monkeypatch, EventReader, "read_blocks")
    with cy.Config(memory=800_000):
        assert_frame_equal(
            history.fit_rate("z", cycle=1, by="site").coefficients(), expected, rel_tol=1e-8
        )
    assert 1 < len(reads) < 6


def test_only_the_most_recent_fit_keeps_its_arrays():
    first = fit_log()
    repr(first)
    read = first._model.source.retained
    references = [weakref.ref(read.snapshot.block), weakref.ref(read.derived)]
    gc.disable()
    try:
        second = fit_log()
        assert [reference() for reference in references] == [None, None]
        reference = weakref.ref(second._model.source.retained.snapshot.block)
        del second
        assert reference() is None
    finally:
        gc.enable()
