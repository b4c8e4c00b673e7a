import io

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._models.rate.estimate import fit_rate
from tests.logs import build_history

SIMULATION = cy.simulate(
    240, rate={"a": 1.0, "b": 2.0}, effects={"x": 0.4, "y": -0.2}, censoring=0.4
)
EXPOSURE = SIMULATION.exposure.with_columns(site=pl.format("site {}", pl.col("id") % 4))
HAS_EVENTS = pl.col("id") % 4 != 3
EVENTS = SIMULATION.events.filter(HAS_EVENTS)
FITS = {
    "rate": lambda events, exposure, **by: build_history(events, exposure, type="type").fit_rate(
        ["x"], shared=["y"], cycle=1, **by
    ),
    "rows": lambda events, exposure, **by: (
        build_history(events, exposure, type="type")
        .to_intervals()
        .cyclic.intervals(id="id", event="event", type="type")
        .fit_rate(["x", "y"], cycle=1, variance="model", **by)
    ),
    "intensity": lambda events, exposure, **by: build_history(
        events, exposure, type="type"
    ).fit_intensity(["x"], **by),
    "glm": lambda events, exposure, **by: exposure.cyclic.fit_glm(
        pl.col("id").is_in(events.lazy().filter(pl.col("time") < 0.3).collect()["id"].implode()),
        ["x"],
        **by,
    ),
}


@pytest.mark.parametrize("model", FITS)
@pytest.mark.parametrize("memory", [None, 30_000])
def test_group_results_match_separate_fits(model, memory):
    with cy.Config(memory=memory):
        fits = FITS[model](EVENTS.lazy(), EXPOSURE.lazy(), by="site")
    assert list(fits) == ["site 0", "site 1", "site 2"]
    assert fits.failures()["site"].to_list() == ["site 3"]
    site_rows = EXPOSURE.filter(site="site 1")
    separate_fit = FITS[model](EVENTS.join(site_rows, "id", how="semi"), site_rows)
    for result in ("coefficients", "statistics", "test", "residuals"):
        table, expected = (
            getattr(fits, result)().filter(site="site 1"),
            getattr(separate_fit, result)(),
        )
        assert_frame_equal(table.select(expected.columns), expected)
    assert_frame_equal(fits.predict(site_rows.lazy()).collect(), separate_fit.predict(site_rows))
    with pytest.raises(cy.DataError, match="no fit for this group"):
        fits.predict(EXPOSURE)


def test_events_of_unknown_subjects_raise_error():
    with_unknown_id = pl.concat([EVENTS, EVENTS.head(1).with_columns(id=pl.col("id") + 999)])
    with pytest.raises(cy.DataError, match="unknown subjects"):
        FITS["rate"](with_unknown_id, EXPOSURE, by="site")


@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_batched_groups_match_separate_fits(ties, monkeypatch):
    """Ids repeat across groups, times tie, and one group has a constant covariate."""
    exposure = SIMULATION.exposure.with_columns(
        pl.col("stop").ceil(), site=pl.col("id") % 4, w=1 + pl.col("id") % 3
    )
    exposure = exposure.with_columns(y=pl.when(pl.col("site") == 2).then(1.0).otherwise("y"))
    events = SIMULATION.events.with_columns((pl.col("time") * 8).ceil() / 8, site=pl.col("id") % 4)
    events, exposure = (frame.with_columns(pl.col("id") // 4) for frame in (events, exposure))
    options = {"cycle": 1, "ties": ties, "weights": "w", "offset": pl.col("w") / 10}
    unbatched_specs = []
    monkeypatch.setattr(
        "polars_cyclic._api.event_history.fit_rate",
        lambda log, **keywords: unbatched_specs.append(log) or fit_rate(log, **keywords),
    )
    fits = build_history(events, exposure, type="type").fit_rate(
        ["x"], shared=["y"], by="site", **options
    )
    monkeypatch.undo()
    assert (list(fits), len(unbatched_specs)) == ([0, 1, 3], 1)
    for site in fits:
        separate_fit = build_history(
            events.filter(site=site), exposure.filter(site=site), type="type"
        ).fit_rate(["x"], shared=["y"], **options)
        for result in ("coefficients", "baseline"):
            assert_frame_equal(
                getattr(fits[site], result)(), getattr(separate_fit, result)(), rel_tol=1e-8
            )
        assert_frame_equal(
            fits[site].statistics().drop("iterations"), separate_fit.statistics().drop("iterations")
        )


def test_row_methods_use_fit_of_each_group():
    fits, rows = FITS["intensity"](EVENTS, EXPOSURE, by="site"), EXPOSURE.filter(HAS_EVENTS)
    site_rows = rows.filter(site="site 1")
    rates = fits.rate(rows.lazy(), at=1.0).collect()
    assert_frame_equal(rates.filter(site="site 1"), fits["site 1"].rate(site_rows, at=1.0))
    assert fits.simulate(rows).height == pytest.approx(EVENTS.height, rel=0.1)
    glms = rows.cyclic.fit_glm("stop", ["y"], family="gaussian", by="site")
    assert_frame_equal(glms.score(rows)[1].drop("site"), glms["site 1"].score(site_rows))
    assert glms.residuals(frame=rows).height == rows.height


def test_unmatched_events_are_reported_and_their_ids_are_not_saved(tmp_path):
    events = pl.concat([EVENTS, EVENTS.head(2).with_columns(id=pl.lit(987_654, pl.Int64))])
    events = events.with_columns(pl.col("id").cast(pl.Float64))
    fits = build_history(events, EXPOSURE, outside="drop").fit_rate(["x"], cycle=1, by="site")
    assert fits.statistics()["events"].sum() == EVENTS.height
    error = fits.failures().filter(pl.col("site").is_null())["error"].item()
    assert "unknown subjects in the log: 2 rows" in error
    assert "987654" in error
    fits.save(tmp_path / "fits.json")
    saved = cy.load(tmp_path / "fits.json").failures()["error"].to_list()
    assert saved == ["the history has no events", "events of unknown subjects in the log"]


@pytest.mark.parametrize(
    "dtype", [pl.Categorical, pl.Enum(["0", "1"]), pl.UInt8, pl.Datetime("ms")]
)
def test_key_columns_keep_dtype(dtype):
    group = (pl.col("id") % 2).cast(pl.String if dtype in (pl.Categorical, pl.Enum) else pl.Int64)
    rows = EXPOSURE.with_columns(group.cast(dtype).alias("<b>"))
    fits = rows.cyclic.fit_glm("stop", ["y"], family="gaussian", by="<b>")
    assert rows.join(fits.statistics(), "<b>").height == rows.height
    assert "<b>" not in fits._repr_html_()


@pytest.mark.parametrize("group", [pl.concat_list("x"), pl.col("x") / 0])
def test_nested_or_nan_keys_raise_error(group):
    with pytest.raises(cy.DataError, match="group"):
        EXPOSURE.with_columns(g=group).cyclic.fit_glm("stop", ["y"], family="gaussian", by="g")


@pytest.mark.parametrize("model", ["rate", "intensity", "glm"])
@pytest.mark.parametrize("lazy", [False, True])
def test_predict_keeps_input_order(model, lazy, monkeypatch):
    monkeypatch.setattr("polars_cyclic._api.group_dispatch._BATCH_ROWS", 5)
    fits = FITS[model](EVENTS, EXPOSURE, by="site")
    rows = EXPOSURE.filter(HAS_EVENTS).sample(12, shuffle=True, seed=0)
    expected = pl.concat(fits[row["site"].item()].predict(row) for row in rows.iter_slices(1))
    with_empty_row = pl.concat([rows.head(3), rows.clear(1), rows.tail(-3)])
    result = fits.predict(with_empty_row.lazy() if lazy else with_empty_row)
    assert isinstance(result, pl.LazyFrame) == lazy
    assert_frame_equal(result.lazy().collect(), expected)
    assert fits.predict(rows.clear()).schema == expected.schema


def test_rate_and_residuals_keep_input_order():
    rows = EXPOSURE.filter(HAS_EVENTS).reverse()
    rates = FITS["intensity"](EVENTS, EXPOSURE, by="site").rate(rows, at=1.0)
    assert rates["id"].to_list() == rows["id"].repeat_by(2).explode().to_list()
    glms = rows.cyclic.fit_glm("stop", ["y"], family="gaussian", by="site")
    residuals = glms.residuals("response", rows)
    assert_frame_equal(residuals.select(rows.columns), rows)
    assert_frame_equal(glms.residuals("response").sort("id"), residuals.sort("id"))


def test_predict_without_frame_forecasts_each_group():
    fits = build_history(EVENTS, EXPOSURE).fit_rate(cycle=1, by="site")
    expected = pl.concat(fits[site].predict(start=4, stop=5) for site in fits)
    assert_frame_equal(
        fits.predict(start=4, stop=5), expected.insert_column(0, pl.Series("site", list(fits)))
    )


def test_predict_without_frame_names_required_columns():
    fits = FITS["rate"](EVENTS, EXPOSURE, by="site")
    with pytest.raises(cy.DataError, match=r"no frame was given.*\['x', 'y'\]"):
        fits.predict(start=4, stop=5)


def test_iterator_argument_is_used_for_every_group():
    fits = build_history(EVENTS, EXPOSURE).fit_rate(cycle=1, by="site")
    assert_frame_equal(fits.curve(at=iter([0.25, 0.5])), fits.curve(at=[0.25, 0.5]))


def test_lookup_by_key():
    exposure = EXPOSURE.with_columns(parity=pl.col("id") // 4 % 2)
    fits = build_history(EVENTS, exposure).fit_rate(cycle=1, by=["site", "parity"])
    assert fits["site 1", 0].statistics()["subjects"].item() == 30
    assert [key in fits for key in [("site 1", 1), ("site 3", 0), "site 1", ["site 1", 0]]] == [
        True,
        False,
        False,
        False,
    ]
    with pytest.raises(cy.ArgumentError, match=r"(?s)no fit for the group.*no events"):
        fits["site 3", 0]
    assert all(fit is fits[key] for key, fit in fits.items())
    file = io.StringIO()
    fits.save(file)
    assert list(cy.load(io.StringIO(file.getvalue()))) == list(fits)


def test_method_or_option_of_another_model_raises_error():
    fits = FITS["rate"](EVENTS, EXPOSURE, by="site")
    with pytest.raises(cy.ArgumentError, match=r"RateFits, which have no test_ageing\(\)"):
        fits.test_ageing()
    with pytest.raises(cy.ArgumentError, match=r"RateFit.curve\(\).*'scale'"):
        fits.curve(scale="link")
    with pytest.raises(cy.ArgumentError, match=r"in the group site='site 0': .*`points`"):
        fits.curve(points=1)


def test_numpy_integer_seed_gives_each_group_its_own_stream():
    fits = build_history(SIMULATION.events, EXPOSURE).fit_intensity(baseline="constant", by="site")
    assert_frame_equal(fits.simulate(EXPOSURE, seed=np.int64(1)), fits.simulate(EXPOSURE, seed=1))
