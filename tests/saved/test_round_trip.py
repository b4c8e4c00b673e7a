"""A loaded model gives the original's results."""

import json
import pickle
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._serialization import records
from polars_cyclic._serialization.values import decode_values, encode_values
from tests.saved.cases import CASES
from tests.saved.helpers import assert_same_results, save_and_load, save_to_text
from tests.saved.version_2_cases import NEW_CASES
from tests.saved.weekly import LOAD, MODELS, NEW_ROWS, fit_weekly_model, list_results


def fit_one_term(term):
    return cy.simulate(12, effects={"x": 0.5, "y": 0.1}).history().fit_rate([term], cycle=1.0)


@pytest.mark.parametrize("model", MODELS)
def test_loaded_and_pickled_fits_give_same_results(model):
    fit = fit_weekly_model(model)
    loaded, expected = save_and_load(fit, [LOAD]), list_results(fit)
    for copy in (loaded, pickle.loads(pickle.dumps(fit))):
        is_compressed = copy is loaded and model in ("rate", "grouped")
        for actual_table, expected_table in zip(list_results(copy), expected, strict=True):
            assert_same_results(actual_table, expected_table, is_compressed=is_compressed)
        assert repr(copy) == repr(fit)
    assert_frame_equal(
        save_and_load(fit).predict(NEW_ROWS.with_columns(LOAD)).drop("load"),
        loaded.predict(NEW_ROWS),
    )
    with pytest.raises(cy.CyclicError, match="saved"):
        loaded.residuals()
    assert "serial" not in save_to_text(fit)
    assert json.loads(save_to_text(loaded))["model"] == json.loads(save_to_text(fit))["model"]


@pytest.mark.parametrize("name", CASES | NEW_CASES)
def test_every_term_family_and_baseline_survives_saving(name):
    case = (CASES | NEW_CASES)[name]
    fit = case.fit()
    loaded = save_and_load(fit, case.expressions, include_subjects=case.include_subjects)
    for method, options in case.calls.values():
        if "frame" in options and not case.include_subjects:
            options = options | {"frame": options["frame"].drop("id", strict=False)}
        actual, expected = (getattr(model, method)(**options) for model in (loaded, fit))
        assert_same_results(actual, expected, is_compressed=name.startswith("rate"))


@pytest.mark.parametrize("model", ["rate", "intensity", "grouped"])
def test_subject_effects_are_saved_only_on_request(model):
    fit = fit_weekly_model(model)
    rows = NEW_ROWS.with_columns(id=pl.Series(["serial-0", "serial-1"]))
    expected = fit.predict(rows)
    assert expected["subject_effect"].null_count() == 0
    loaded = save_and_load(fit, [LOAD], include_subjects=True)
    assert_same_results(loaded.predict(rows), expected, is_compressed=model != "intensity")
    assert_frame_equal(loaded.subject_effects(), fit.subject_effects())
    for source in (fit, loaded):
        effects = save_and_load(source, [LOAD]).predict(rows)["subject_effect"]
        assert effects.null_count() == len(effects)


def test_expression_is_not_replaced_by_its_input_column():
    fit, rows = fit_one_term(pl.col("x") * 2), pl.DataFrame({"x": [1], "start": 4, "stop": 5})
    with pytest.raises(cy.DataError, match="expressions="):
        save_and_load(fit).predict(rows)
    with pytest.raises(cy.ArgumentError, match="does not use"):
        save_and_load(fit, [pl.col("x") * 3])
    loaded = save_and_load(fit, pl.col("x") * 2)
    assert_same_results(loaded.predict(rows), fit.predict(rows), is_compressed=True)


@pytest.mark.parametrize(
    ("fitted", "other"),
    [
        [pl.col("x").cast(int).is_in([1, 2, value, 8]).alias("z") for value in (4, 0)],
        [function(pl.col("x") * 1.0) for function in (np.exp, np.sin)],
    ],
)
def test_different_expression_with_same_text_is_refused(fitted, other):
    fit = fit_one_term(fitted)
    assert_frame_equal(save_and_load(fit, fitted).coefficients(), fit.coefficients())
    with pytest.raises(cy.ArgumentError, match="does not use"):
        save_and_load(fit, other)


@pytest.mark.parametrize(
    "array",
    [
        *(np.array([0, limit]) for limit in (127, 128, -128, -129, 2**31, 2**63 - 1, -(2**63))),
        np.array([[np.nan, -np.inf], [1e-300, 0.1]]).T,
        np.array([True, False]),
        np.zeros((0, 3)),
        np.zeros((2, 0), int),
    ],
)
def test_array_encoding_is_exact(array):
    np.testing.assert_array_equal(decode_values(encode_values(array)), array, strict=True)


def test_scalar_encoding_is_exact():
    repeated_hour = datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1)
    values = (np.inf, 2**70, "$", date(1, 1, 1), timedelta(-1, 0, 1), repeated_hour)
    decoded = decode_values(encode_values(values))
    assert decoded == values
    assert decoded[-1].utcoffset() == timedelta(hours=1)


def test_state_attribute_missing_from_schema_is_refused(monkeypatch):
    @dataclass
    class State:
        old: int
        new: int = 0

    monkeypatch.setattr(records, "_BINDINGS", {})

    @records.bind_state_class(State)
    class StateRecord(records.Record):
        old: int

    with pytest.raises(TypeError, match=r"differ in \['new'\]"):
        records.convert_from_state(State(1), include_subjects=False)
