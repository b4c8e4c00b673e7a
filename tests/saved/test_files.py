"""Paths, file objects and invalid files."""

import gzip
import io
import json
import os

import pytest
from polars.testing import assert_frame_equal

import polars_cyclic as cy
from polars_cyclic._serialization.files import write_document
from tests.saved.helpers import save_to_text


@pytest.fixture(scope="module")
def fit():
    return cy.simulate(12, effects={"x": 0.5}).history().fit_rate(["x"], cycle=1.0)


@pytest.mark.parametrize("open_file", [open, gzip.open])
@pytest.mark.parametrize("mode", ["b", "t"])
def test_file_objects_are_accepted_and_left_open(fit, tmp_path, open_file, mode):
    with open_file(tmp_path / "model", "w" + mode) as file:
        fit.save(file)
        assert not file.closed
    with open_file(tmp_path / "model", "r" + mode) as file:
        assert_frame_equal(cy.load(file).coefficients(), fit.coefficients())
        assert not file.closed


@pytest.mark.parametrize(
    ("edit", "message", "code"),
    [
        (lambda text: text[: len(text) // 2], "damaged", "invalid_file"),
        (lambda text: text.replace('"breslow"', '"efron"'), "damaged", "invalid_file"),
        (lambda text: text.replace('"version": 2', '"version": 0'), "damaged", "invalid_file"),
        (lambda text: text.replace('"version": 2', '"version": 99'), "newer", "newer_format"),
        (lambda text: f"[{text}]", "not a saved", "invalid_file"),
        (lambda text: "", "not a saved", "invalid_file"),
    ],
)
def test_invalid_file_is_refused(fit, tmp_path, edit, message, code):
    path = tmp_path / "model.json"
    path.write_text(edit(save_to_text(fit)))
    with pytest.raises(cy.DataError, match=f"model.json .*{message}") as raised:
        cy.load(path)
    assert raised.value.code == code


@pytest.mark.parametrize("change", [{"axis": 3}, {"record": "os.system"}, {"unknown": 1}])
def test_content_outside_schema_is_refused_despite_valid_checksum(fit, tmp_path, change):
    write_document(json.loads(save_to_text(fit))["model"] | change, tmp_path / "model.json")
    with pytest.raises(cy.DataError, match="damaged"):
        cy.load(tmp_path / "model.json")


def test_large_file_is_refused_from_its_header():
    file = io.BytesIO(b"id,time\n" * 1_000_000)
    with pytest.raises(cy.DataError, match="not a saved"):
        cy.load(file)
    assert file.tell() <= 2048


def test_missing_file_and_wrong_argument_are_named(tmp_path):
    with pytest.raises(cy.CyclicError, match=r"could not read .*absent") as raised:
        cy.load(tmp_path / "absent")
    assert raised.value.code == "io_error"
    with pytest.raises(cy.ArgumentError, match="path or a file object, not int"):
        cy.load(3)


def test_fit_class_is_checked(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    assert isinstance(cy.load(tmp_path / "model.json", fit_class=cy.RateFit), cy.RateFit)
    with pytest.raises(cy.DataError, match="holds a RateFit"):
        cy.load(tmp_path / "model.json", fit_class=cy.GLMFit)


def test_failed_save_keeps_old_file(fit, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(cy.CyclicError, match="No space"):
        fit.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
