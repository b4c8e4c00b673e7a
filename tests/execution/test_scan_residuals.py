"""`scan_residuals` streams the rows of `residuals`."""

import io
import pickle
from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._models.rate import fitted_model
from tests.execution.test_retention import count_calls

LOG = cy.simulate(
    24, cycle="1w", cycles=3, start=date(2024, 1, 1), rate={"a": 2.0, "b": 1.0}, effects={"x": 0.5}
)
EXPOSURE = LOG.exposure.with_columns(pl.col("id").cast(pl.Int32), site=pl.col("id") // 12)
HISTORY = LOG.events.lazy().cyclic.events(id="id", time="time", type="type", exposure=EXPOSURE)
SYSTEM = pl.DataFrame({"time": [1.0, 4.0, 6.0, 9.0]}).cyclic.events(time="time", stop=10)
FITS = {
    "rate": lambda: HISTORY.fit_rate("x", cycle="1w"),
    "strata": lambda: HISTORY.fit_rate("x", cycle="1w", strata="site"),
    "grouped": lambda: HISTORY.fit_rate(cycle="1w", by="site"),
    "intensity": lambda: HISTORY.fit_intensity("x", baseline="constant"),
    "system": SYSTEM.fit_intensity,
    "glm": lambda: EXPOSURE.cyclic.fit_glm("id", "x", family="poisson"),
    "grouped glm": lambda: EXPOSURE.cyclic.fit_glm("id", [], family="poisson", by="site"),
}


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("rate", ["martingale", "score", "dfbeta", "schoenfeld"]),
        ("strata", ["martingale", "schoenfeld"]),
        ("grouped", ["martingale"]),
        ("intensity", ["martingale", "rescaled"]),
        ("system", ["rescaled"]),
        ("glm", ["pearson"]),
        ("grouped glm", ["response"]),
    ],
)
def test_scan_has_the_rows_and_schema_of_residuals(name, kinds):
    fit = FITS[name]()
    for kind in kinds:
        expected, scan = fit.residuals(kind), fit.scan_residuals(kind)
        assert scan.collect_schema() == expected.schema
        assert_frame_equal(pickle.loads(pickle.dumps(scan)).collect(), expected)


def test_scan_formats_one_block_at_a_time(monkeypatch, tmp_path):
    fit = FITS["rate"]()
    expected = fit.residuals("schoenfeld")
    calls = count_calls(monkeypatch, fitted_model.FittedRateModel, "_format_residuals")
    with cy.Config(memory=40_000, temp_dir=tmp_path):
        table = fit.scan_residuals("schoenfeld").collect()
    assert len(calls) > 2
    assert not list(tmp_path.iterdir())
    assert_frame_equal(table.sort(table.columns), expected.sort(table.columns), abs_tol=1e-9)


def test_loaded_fit_refuses_to_scan():
    file = io.BytesIO()
    SYSTEM.fit_intensity().save(file)
    with pytest.raises(cy.CyclicError, match="scan_residuals needs the data"):
        cy.load(io.BytesIO(file.getvalue())).scan_residuals()
