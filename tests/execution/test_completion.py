"""A fit from a lazy source needs no second read for its summaries."""

import io

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy

LOG = cy.simulate(40, cycles=3, rate=6.0, effects={"x": 0.5}, frailty=0.2, entry=0.3)
SEASON = cy.Cosinor("time", 1)
MODELS = ["breslow", "efron", "intensity", "glm"]


def fit_model(events, model, **options):
    if model == "glm":
        return cy.Cyclic(events).fit_glm(pl.col("id") % 2 == 0, SEASON, **options)
    history = cy.Cyclic(events).events(id="id", time="time", exposure=LOG.exposure)
    if model == "intensity":
        return history.fit_intensity(["x", SEASON], **options)
    covariates = () if options.get("by") else "x"
    return history.fit_rate(covariates, cycle=1, ties=model, variance="robust", **options)


def collect_summaries(fit, model):
    tables = [fit.curve(points=5), fit.peaks(), fit.test_seasonality()]
    if model != "glm":
        window = {"by": "x", "start": 3.1, "stop": 3.9}
        tables += [fit.predict(LOG.exposure, **window, method=m) for m in ("forecast", "model")]
        tables.append(fit.cycles())
    if model in ("breslow", "efron"):
        tables += [fit.baseline(), fit.baseline([0.3], band=True), fit.test_periodicity()]
    file = io.BytesIO()
    fit.save(file)
    return [*tables, cy.load(io.BytesIO(file.getvalue())).coefficients()]


@pytest.mark.parametrize("memory", [None, 60_000], ids=["kept", "completed"])
@pytest.mark.parametrize("model", MODELS)
def test_summaries_survive_the_removal_of_the_source(model, memory, tmp_path):
    path, spill_directory = tmp_path / "log.parquet", tmp_path / "spill"
    LOG.events.write_parquet(path)
    spill_directory.mkdir()
    with cy.Config(memory=memory, temp_dir=spill_directory):
        fit = fit_model(pl.scan_parquet(path), model)
    assert not list(spill_directory.iterdir())
    path.unlink()
    expected = fit_model(LOG.events, model)
    assert repr(fit) == repr(expected)
    pairs = zip(collect_summaries(fit, model), collect_summaries(expected, model), strict=True)
    for table, expected_table in pairs:
        assert_frame_equal(table, expected_table, rel_tol=1e-6)
    with pytest.raises(cy.DataError, match="source has changed"):
        fit.residuals().lazy().collect()


@pytest.mark.parametrize("memory", [None, 60_000], ids=["kept", "completed"])
def test_grouped_fit_ignores_rows_that_are_appended_later(memory, tmp_path):
    path = tmp_path / "log.parquet"
    LOG.events.write_parquet(path)
    with cy.Config(memory=memory):
        fits = fit_model(pl.scan_parquet(path), "breslow", by="x")
    pl.concat([LOG.events, LOG.events.head(50)]).write_parquet(path)
    assert_frame_equal(fits.curve(), fit_model(LOG.events, "breslow", by="x").curve())
