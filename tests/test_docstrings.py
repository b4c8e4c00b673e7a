"""Every public function and method is documented, and every docstring example runs."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import polars_cyclic as cy
from polars_cyclic._api.plots.fit_plots import FitPlots
from polars_cyclic._api.plots.history_plots import HistoryPlots

ROOT = Path(__file__).parents[1]
SECTION_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
FIT_CLASSES = (cy.RateFit, cy.IntensityFit, cy.GLMFit)
METHOD_CLASSES = (*FIT_CLASSES, cy.Cyclic, cy.CyclicExpr, cy.EventHistory, cy.Simulation, cy.Cycle)


def list_methods(cls):
    members = inspect.getmembers(cls, inspect.isroutine)
    return {name: method for name, method in members if not name.startswith("_")}


def list_public_functions():
    functions = [getattr(cy, name) for name in cy.__all__ if name.islower()]
    for cls in (*METHOD_CLASSES, FitPlots, HistoryPlots):
        functions += list_methods(cls).values()
    # The other methods of a GroupedFit refer to the method that they stack.
    functions += [cy.GroupedFit.predict, cy.GroupedFit.failures, cy.PeriodicCS.learn]
    return {function.__qualname__: function for function in functions}


def parse_sections(function):
    _, *parts = SECTION_HEADING.split(inspect.getdoc(function) or "")
    return dict(zip(parts[::2], parts[1::2], strict=True))


def get_parameter_names(function):
    return set(inspect.signature(function).parameters) - {"self"}


PUBLIC_FUNCTIONS = list_public_functions()


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_public_function_has_numpy_sections(name):
    function = PUBLIC_FUNCTIONS[name]
    sections = parse_sections(function)
    if set(sections) == {"See Also"}:  # an alias
        target = PUBLIC_FUNCTIONS[sections["See Also"].strip()]
        assert inspect.signature(function) == inspect.signature(target)
        return
    parameters = get_parameter_names(function)
    required = {"Returns", "Examples"} | ({"Parameters", "Raises"} if parameters else set())
    assert required - set(sections) == set()
    entries = re.findall(r"^(\S[^:\n]*)", sections.get("Parameters", ""), re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(entries))) == parameters
    assert ">>> " in sections["Examples"]


@pytest.mark.parametrize("fit_class", FIT_CLASSES)
def test_grouped_fit_has_every_method_and_parameter(fit_class):
    grouped_methods = list_methods(cy.GroupedFit)
    for name, method in list_methods(fit_class).items():
        assert name in grouped_methods
        assert get_parameter_names(method) - get_parameter_names(grouped_methods[name]) == set()


@pytest.mark.parametrize(
    "module_name",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sorted(ROOT.glob("polars_cyclic/**/*.py"))
        if ">>> " in path.read_text(encoding="utf-8")
    ],
)
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(importlib.import_module(module_name))
    assert results.attempted
    assert not results.failed
