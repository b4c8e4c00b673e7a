"""Submitting tasks to a Dask cluster, and waiting for them without blocking it or for ever."""

import math
import os
import pickle
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib.metadata import version
from typing import Any

import dask
import distributed
import numpy as np
import polars as pl

from polars_cyclic._errors import CyclicError
from polars_cyclic._execution.config import DEFAULT_MEMORY_FRACTION, Config
from polars_cyclic._plans import pickle_portably

# How long the cluster may have no workers: from the start, and after losing them.
STARTUP_TIMEOUT_SECONDS, RESTART_TIMEOUT_SECONDS = 5.0, 120.0
_POLL_SECONDS = 0.5


class TaskResult:
    """A task's value with its size, by which Dask spills results and places tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._byte_count = _estimate_bytes(value)

    def __sizeof__(self) -> int:
        return self._byte_count


class DaskSession:
    """Every future that it returns holds a `TaskResult`."""

    def __init__(self, config: Config) -> None:
        self.config, self._client = config, config.client
        if self._client.status != "running":
            raise CyclicError("the Dask `client` is closed", code="cluster_error")
        self._has_seen_workers = False

    def get_resources(self) -> tuple[int, int, float]:
        """Return the threads of all workers, those of the largest, and the least default budget."""
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        thread_counts = [worker["nthreads"] for worker in workers] or [1]
        limits = [worker["memory_limit"] for worker in workers if worker["memory_limit"]]
        budget = DEFAULT_MEMORY_FRACTION * min(limits) if limits else Config().budget
        return sum(thread_counts), max(thread_counts), budget

    def share_value(self, value: Any) -> Any:
        """Send `value` once, for many tasks. Unlike scattered data, it survives a lost worker."""
        # Running sums are legitimately large.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return self.submit_task(pickle.loads, pickle_portably(value))

    def submit_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on a worker, with each future among `arguments` replaced by its value."""
        key = f"polars-cyclic-{function.__name__.strip('_')}-{os.urandom(16).hex()}"
        return self._client.submit(_run_task, _get_versions(), function, *arguments, key=key)

    def fetch_value(self, future: Any) -> Any:
        # A task that waits must give up its thread, which may be the cluster's only one.
        with distributed.worker_client() if _is_in_task() else nullcontext():
            self._wait_until_done(future)
            try:
                return future.result().value
            except distributed.KilledWorker as error:
                raise CyclicError(
                    "Dask workers died repeatedly while running one task",
                    "lower cy.Config(memory=...), and check the workers' logs",
                    code="cluster_error",
                ) from error

    def collect_plan(self, plan: pl.LazyFrame) -> pl.DataFrame:
        result: pl.DataFrame = self.fetch_value(
            self.submit_task(_collect_plan, pickle_portably(plan))
        )
        return result

    def _wait_until_done(self, future: Any) -> None:
        # An adaptive cluster starts workers for the waiting tasks, however long that takes.
        is_adaptive = getattr(self._client.cluster, "_adaptive", None) is not None
        last_worker_time = time.monotonic()
        while True:
            try:
                future.exception(timeout=_POLL_SECONDS)
            except TimeoutError:
                if self._client.nthreads():
                    self._has_seen_workers, last_worker_time = True, time.monotonic()
            else:
                self._has_seen_workers = True
                return
            timeout = RESTART_TIMEOUT_SECONDS if self._has_seen_workers else STARTUP_TIMEOUT_SECONDS
            if time.monotonic() - last_worker_time > (math.inf if is_adaptive else timeout):
                future.cancel()
                raise CyclicError(
                    f"the Dask cluster has had no workers for {timeout:g} seconds",
                    "call client.wait_for_workers(1) first",
                    code="cluster_error",
                )


def _run_task(versions: str, function: Callable[..., Any], *arguments: Any) -> TaskResult:
    # Polars' hashes, which assign rows to blocks, and its plans differ between versions.
    if versions != _get_versions():
        raise CyclicError(
            f"a Dask worker has {_get_versions()}, and the client has {versions}",
            "install the same versions on every worker",
            code="cluster_error",
        )
    with Config(progress=False):
        values = (item.value if isinstance(item, TaskResult) else item for item in arguments)
        return TaskResult(function(*values))


def _collect_plan(pickled_plan: bytes) -> pl.DataFrame:
    plan: pl.LazyFrame = pickle.loads(pickled_plan)
    return plan.collect()


@cache
def _get_versions() -> str:
    return f"polars-cyclic {version('polars-cyclic')} and Polars {pl.__version__}"


def _is_in_task() -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True


def _estimate_bytes(value: Any, depth: int = 6) -> int:
    match value:
        case np.ndarray():
            return value.nbytes
        case pl.DataFrame() | pl.Series():
            return int(value.estimated_size())
        case bytes():
            return len(value)
        case tuple() | list():
            children = value
        case dict():
            children = list(value.values())
        case _:
            children = list(getattr(value, "__dict__", {}).values())
    return 64 + (sum(_estimate_bytes(child, depth - 1) for child in children) if depth else 0)
