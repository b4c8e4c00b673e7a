import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polars_cyclic as cy
from polars_cyclic._design import positions
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling, DesignMoments
from polars_cyclic._design.selection import select_knots


@pytest.fixture(scope="module")
def bases(reference):
    return json.loads((reference / "periodic" / "bases.json").read_text())


def compute_columns(term, x):
    return pl.DataFrame({"x": x}, strict=False).cyclic.with_basis(term).drop("x").to_numpy()


@pytest.mark.parametrize("basis_type", ["rcs", "periodic_rcs", "periodic_cs"])
def test_columns_match_reference(bases, basis_type):
    for case in bases["bases"]:
        if case[basis_type] is None:
            continue
        (low, high), knots, expected = case["bounds"], case["knots"], np.array(case[basis_type])
        periodic = cy.PeriodicRCS if basis_type == "periodic_rcs" else cy.PeriodicCS
        cycle = cy.Cycle(high - low, origin=low)
        term = cy.RCS("x", knots) if basis_type == "rcs" else periodic("x", cycle, knots)
        expected = expected[:, expected.any(axis=0)]  # a knot on a bound gives no column
        actual = compute_columns(term, [float(x) for x in case["x"]])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9 * np.abs(expected).max())


def test_default_knots_match_reference(bases):
    for case in bases["default_knots"]:
        frame = pl.DataFrame({"x": pl.Series(case["x"], dtype=pl.Float64, strict=False)})
        for result in case["results"]:
            term = cy.RCS("x", result["k"])
            if result["knots"] is None:
                with pytest.raises(cy.DataError, match="too few distinct"):
                    term.learn(frame)
            else:
                np.testing.assert_allclose(term.learn(frame).knots, result["knots"], atol=1e-9)


@given(
    basis_type=st.sampled_from([cy.PeriodicRCS, cy.PeriodicCS]),
    origin=st.sampled_from([0, -3.5, 2020, 1e6]),
    length=st.sampled_from([1, 24, 365.25]),
    knot_indices=st.lists(st.integers(1, 19), min_size=4, max_size=8, unique=True),
)
def test_periodic_spline_is_twice_differentiable_at_renewal(
    basis_type, origin, length, knot_indices
):
    term = basis_type(
        "x", cy.Cycle(length, origin=origin), [origin + length * p / 20 for p in knot_indices]
    )
    steps = np.arange(1, 5) / 100
    # Four points on each side of the renewal, short of any knot, give that side's cubic exactly.
    after, before = (
        np.polyfit(side, compute_columns(term, origin + length * (1 + side)), 3)
        for side in (steps, -steps)
    )
    scale = np.abs(compute_columns(term, origin + length * np.linspace(0, 1, 50))).max(axis=0)
    np.testing.assert_allclose(after[1:] / scale, before[1:] / scale, atol=1e-3)


def test_learn_fixes_knots_for_other_data():
    x = np.random.default_rng(0).uniform(0, 24, 300)
    term = cy.PeriodicCS("x", 24)
    learned = term.learn(pl.DataFrame({"x": x}))
    np.testing.assert_allclose(compute_columns(learned, x[:20]), compute_columns(term, x)[:20])
    assert not np.allclose(compute_columns(term, x[:20]), compute_columns(term, x)[:20])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cy.PeriodicRCS("x", 1, knots=3), "4 or more"),
        (lambda: cy.PeriodicCS("x", 1, knots=10**6), "too many knots"),
        (lambda: cy.Cosinor("x", 1, harmonics=0), "1 or more"),
        (lambda: compute_columns(cy.PeriodicCS("x", 12, [1, 5, 13]), [1.0]), "coincide"),
        (lambda: compute_columns(cy.PeriodicCS("x", 12, "aic"), np.arange(20.0)), "likelihood"),
    ],
)
def test_invalid_term_raises(build, message):
    with pytest.raises(cy.CyclicError, match=message):
        build()


def test_knots_from_rounded_positions_match_exact_knots(monkeypatch):
    frame = pl.LazyFrame({"x": np.random.default_rng(0).normal(size=2000)})
    expected = cy.RCS("x", 5).learn(frame).knots
    monkeypatch.setattr(positions, "MAX_EXACT_ROWS", 100)
    np.testing.assert_allclose(cy.RCS("x", 5).learn(frame).knots, expected, atol=1e-5)


def test_scaling_from_several_blocks_whitens_basis_columns():
    design = Design.from_covariates(cy.Cosinor("x", 1, 2))
    matrix = design.build_matrix([np.linspace(0, 0.8, 300)], 300)
    moments = [DesignMoments.from_matrix(design, block) for block in np.split(matrix, [70], axis=1)]
    scaling = ColumnScaling.from_moments(design, moments)
    scaled = scaling.scale_columns(matrix)
    np.testing.assert_allclose(scaled @ scaled.T / 300, np.eye(4) / 4, atol=1e-12)
    np.testing.assert_allclose(scaling.transform @ (matrix - scaling.centre[:, None]), scaled)


def test_select_knots_takes_lowest_aic_and_skips_failures():
    def compute_aic(design):
        knot_count = len(design.terms[0].basis.knots)
        if knot_count == 3:
            raise cy.FitError("no convergence")
        return 0.1 * abs(knot_count - 6)

    design = Design.from_covariates(cy.RCS("x", "aic").bind_dtype(pl.Float64()))
    selected, candidates = select_knots(design, {0: (np.arange(500.0), np.ones(500))}, compute_aic)
    assert len(selected.terms[0].basis.knots) == 6
    assert [row.knots for row in candidates if row.chosen or row.aic is None] == [3, 6]
