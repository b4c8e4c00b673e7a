"""The scope of a `Config`, and progress bars."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import polars_cyclic as cy
from polars_cyclic._execution import progress
from polars_cyclic._execution.config import get_config
from tests.execution.helpers import scan_history


def get_memory_setting():
    return get_config().memory


def test_config_applies_to_threads_started_inside_it_while_it_is_open():
    with ThreadPoolExecutor(1) as earlier_pool, ThreadPoolExecutor(1) as inner_pool:
        earlier_pool.submit(get_memory_setting).result()
        with cy.Config(memory="1GB"):
            with cy.Config(memory="2GB"):
                assert inner_pool.submit(get_memory_setting).result() == "2GB"
                assert earlier_pool.submit(get_memory_setting).result() is None
            assert inner_pool.submit(get_memory_setting).result() == "1GB"
        assert inner_pool.submit(get_memory_setting).result() is None


def test_thread_config_overrides_inherited_one_only_in_that_thread():
    def enter_own_config():
        with cy.Config(memory="3GB"):
            return get_memory_setting(), sibling_pool.submit(get_memory_setting).result()

    with (
        cy.Config(memory="1GB"),
        ThreadPoolExecutor(1) as pool,
        ThreadPoolExecutor(1) as sibling_pool,
    ):
        assert pool.submit(enter_own_config).result() == ("3GB", "1GB")


@pytest.mark.parametrize(
    ("memory", "expected"), [("1GiB", 2**30), ("1.5 mb", 1_500_000), (2048, 2048)]
)
def test_memory_is_parsed(memory, expected):
    assert cy.Config(memory=memory).budget == expected


@pytest.mark.parametrize("memory", [0, -1, "lots", "1PB"])
def test_invalid_memory_is_refused(memory):
    with pytest.raises(cy.ArgumentError, match="`memory` must be a size"):
        cy.Config(memory=memory)


@pytest.mark.parametrize(
    ("is_terminal", "is_enabled", "expected"),
    [(True, True, True), (False, True, False), (True, False, False)],
)
def test_progress_shows_only_in_terminals(
    data_directory, monkeypatch, is_terminal, is_enabled, expected
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with cy.Config(progress=is_enabled):
        scan_history(data_directory).fit_rate(["x"], cycle=1)
    assert ("fit_rate" in stream.getvalue()) == expected
