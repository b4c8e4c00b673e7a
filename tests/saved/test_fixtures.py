"""Files written by each release must open, and give the results that were stored with them."""

import json
from pathlib import Path

import polars as pl
import pytest

import polars_cyclic as cy
from tests.saved.cases import CASES, convert_to_json
from tests.saved.helpers import assert_same_results, save_and_load
from tests.saved.version_2_cases import FIXTURE_CASES, VERSION_2
from tests.saved.weekly import LOAD, MODELS, list_results

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.mark.parametrize(
    ("directory", "name", "case"),
    [
        pytest.param(directory, name, case, id=f"{directory.name}-{name}")
        for directory, cases in ((VERSION_1, CASES), (VERSION_2, FIXTURE_CASES))
        for name, case in cases.items()
    ],
)
def test_fixture_gives_stored_results(directory, name, case):
    loaded = cy.load(directory / f"{name}.json", expressions=case.expressions)
    stored = json.loads((directory / f"{name}.expected.json").read_text())
    for label, (method, options) in case.calls.items():
        actual = convert_to_json(getattr(loaded, method)(**options))
        for column, expected in stored[label].items():
            if any(isinstance(value, float) for value in expected):
                expected = [
                    None if value is None else pytest.approx(value, rel=1e-6, abs=1e-9)
                    for value in expected
                ]
            assert actual[column] == expected, (label, column)


@pytest.mark.parametrize("model", MODELS)
def test_weekly_version_1_fixture_gives_stored_results(model):
    loaded = cy.load(VERSION_1 / f"weekly_{model}.json", expressions=[LOAD])
    actual = [
        value
        for table in list_results(loaded, **({} if model == "glm" else {"method": "model"}))
        for column in table.select(
            pl.col(pl.Float64).exclude("variance_df", "denominator_df", "subject_effect")
        )
        for value in column
    ]
    expected = json.loads((VERSION_1 / "weekly.expected.json").read_text())[model]
    assert actual == pytest.approx(expected, rel=1e-5, abs=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_version_1_fixture_keeps_results_when_saved_again(name):
    case = CASES[name]
    original = cy.load(VERSION_1 / f"{name}.json", expressions=case.expressions)
    loaded = save_and_load(original, case.expressions)
    for method, options in case.calls.values():
        actual, expected = (getattr(model, method)(**options) for model in (loaded, original))
        # These fixtures have at most 50 clusters, so saving pools their exact covariance.
        assert_same_results(actual, expected, is_compressed=name.startswith("rate"), tolerance=0.25)
