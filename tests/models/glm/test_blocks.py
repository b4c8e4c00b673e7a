import pickle

import numpy as np
import polars as pl
import pytest
from polars.io.plugins import register_io_source
from polars.testing import assert_frame_equal

import polars_cyclic as cy

TERMS = ["x", "g", cy.PeriodicCS("t", 12, knots=3)]


def assert_fits_agree(fits, rows):
    for call in (
        lambda fit: fit.coefficients(),
        lambda fit: fit.statistics().drop("iterations"),
        lambda fit: fit.curve(),
        lambda fit: fit.test_seasonality(method="lrt"),
        lambda fit: fit.predict(rows, by="g"),
        lambda fit: fit.score(rows),
    ):
        assert_frame_equal(*map(call, fits), rel_tol=1e-9, abs_tol=1e-9)


@pytest.mark.parametrize("options", [{}, {"cluster": "id", "variance": "robust", "weights": "w"}])
def test_out_of_core_fit_matches_in_memory_fit(rows, fit_family, options, tmp_path):
    rows.write_parquet(tmp_path / "rows.parquet")
    with cy.Config(memory=20_000, temp_dir=tmp_path):
        spilled = fit_family(pl.scan_parquet(tmp_path / "rows.parquet"), TERMS, **options)
    assert_fits_agree([spilled, fit_family(rows, TERMS, **options)], rows)
    assert [path.name for path in tmp_path.iterdir()] == ["rows.parquet"]


@pytest.mark.parametrize("cluster", [None, (pl.col("row") // 2).cast(pl.String)])
def test_out_of_core_fit_matches_with_many_clusters(rows, cluster):
    frame = rows.sample(30_000, with_replacement=True, seed=0).with_row_index("row")
    with cy.Config(memory="2MB"):
        spilled = frame.lazy().cyclic.fit_glm("flag", TERMS, cluster=cluster)
    assert_fits_agree([spilled, frame.cyclic.fit_glm("flag", TERMS, cluster=cluster)], frame)


def test_cluster_folds_are_invariant_to_partitioning(rows):
    fit = rows.cyclic.fit_glm("flag", TERMS, cluster="id")
    with cy.Config(memory=20_000):
        spilled = fit.cross_validate(4, 2)
    assert_frame_equal(spilled, fit.cross_validate(4, 2), rel_tol=1e-8)


def test_source_read_count_is_bounded(rows):
    reads = []

    def scan(names, predicate, count, _):
        reads.append(names)
        yield rows.select(names or rows.columns).head(count or rows.height)

    with cy.Config(memory=20_000):
        source = register_io_source(scan, schema=rows.schema)
        source.cyclic.fit_glm("flag", [cy.PeriodicCS("t", 12, "aic")], cluster="id")
    assert len(reads) <= 4
    assert {name for names in reads for name in names} == {"flag", "t", "id"}


def test_changed_source_is_refused(rows, tmp_path):
    rows.write_csv(tmp_path / "rows.csv")
    fit = pl.scan_csv(tmp_path / "rows.csv").cyclic.fit_glm("flag", TERMS)
    before = fit.test_seasonality()
    rows.reverse().write_csv(tmp_path / "rows.csv")
    assert fit.residuals().height == rows.height
    rows.with_columns(pl.col("flag").reverse()).write_csv(tmp_path / "rows.csv")
    assert_frame_equal(fit.test_seasonality(), before)
    for call in (fit.residuals, fit.cross_validate, fit.origin_sensitivity):
        with pytest.raises(cy.DataError, match="has changed"):
            call()


def test_loaded_fit_matches_original(rows, fit_family, tmp_path):
    frame = rows.with_columns(id=pl.format("secret{}", "id"))
    fit = fit_family(frame, ["x", cy.PeriodicCS("t", 12, "aic", by="g")], cluster="id")
    fit.save(tmp_path / "fit.json")
    loaded = cy.load(tmp_path / "fit.json")
    assert "secret" not in (tmp_path / "fit.json").read_text()
    assert_fits_agree([loaded, fit], frame)
    assert_frame_equal(loaded.test_groups(), fit.test_groups())
    assert_frame_equal(loaded.peaks(), pickle.loads(pickle.dumps(fit)).peaks())
    assert repr(loaded) == repr(fit)
    with pytest.raises(cy.CyclicError, match="needs the data"):
        loaded.cross_validate()


def test_level_absent_from_sample_is_fitted():
    generator, size = np.random.default_rng(0), 170_000
    frame = pl.DataFrame({"y": generator.normal(size=size), "rare": np.arange(size) == 7})
    fit = frame.cyclic.fit_glm("y", ["rare"], family="gaussian")
    assert fit.coefficients()["estimate"].sum() == pytest.approx(frame["y"][7])
