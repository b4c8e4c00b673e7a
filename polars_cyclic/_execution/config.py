"""Settings for memory, a Dask cluster and progress bars."""

import os
import re
import threading
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

lazy import psutil

from polars_cyclic._errors import ArgumentError

DEFAULT_MEMORY_FRACTION = 0.4
_ACTIVE_CONFIGS: ContextVar[tuple[Config, ...]] = ContextVar("polars_cyclic_config", default=())
_MAIN_THREAD_CONFIGS: list[tuple[Config, frozenset[threading.Thread]]] = []
"""The main thread's open blocks, each with the threads that were running when it was entered."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Execution settings for the calls inside a `with` block. They do not change results.

    A block in the main thread also applies to the threads that are started inside it, such as a
    thread pool's, unless they enter their own.

    Parameters
    ----------
    memory : int or str, optional
        The working memory, in bytes or as text such as `"1GiB"`; with `client`, also of each
        worker. Larger work is partitioned. By default 40% of what the process may use.
    client : distributed.Client, optional
        A Dask client, whose workers then read and hold the data.
    progress : bool, default True
        Whether a call that lasts over two seconds shows a bar, in terminals and notebooks.
    temp_dir : str or path-like, optional
        The parent of the private spill directory. By default the system's temporary directory.

    Raises
    ------
    ArgumentError
        `memory` is not a positive size, or `client` is not a Dask client.

    Examples
    --------
    >>> import polars_cyclic as cy
    >>> with cy.Config(memory="1GiB") as config:
    ...     fit = cy.simulate(50).history().fit_rate(cycle=1.0)
    >>> config.budget
    1073741824
    """

    memory: str | int | None = None
    client: Any = None
    progress: bool = True
    temp_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.memory is not None:
            _parse_bytes(self.memory)
        if self.client is not None and not hasattr(self.client, "scatter"):
            raise ArgumentError(
                f"`client` must be a Dask Client, not {self.client!r}",
                "install the `dask` extra, and pass a distributed.Client",
            )

    @property
    def budget(self) -> int:
        """The working memory in bytes."""
        if self.memory is None:
            return int(DEFAULT_MEMORY_FRACTION * _read_memory_limit())
        return _parse_bytes(self.memory)

    def __enter__(self) -> Self:
        _ACTIVE_CONFIGS.set((*_ACTIVE_CONFIGS.get(), self))
        if threading.current_thread() is threading.main_thread():
            _MAIN_THREAD_CONFIGS.append((self, frozenset(threading.enumerate())))
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE_CONFIGS.set(_ACTIVE_CONFIGS.get()[:-1])
        if threading.current_thread() is threading.main_thread():
            # Asynchronous tasks may leave their blocks in any order.
            indices = [i for i, (config, _) in enumerate(_MAIN_THREAD_CONFIGS) if config is self]
            for index in indices[-1:]:
                del _MAIN_THREAD_CONFIGS[index]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "client": None}  # A connection cannot be pickled.


def get_config(fallback: Config | None = None) -> Config:
    """Return the innermost active settings, or else `fallback`: those that a fit was made under."""
    if active := _ACTIVE_CONFIGS.get():
        return active[-1]
    # A new thread has an empty context.
    for config, earlier_threads in _MAIN_THREAD_CONFIGS[::-1]:
        if threading.current_thread() not in earlier_threads:
            return config
    if fallback is None:
        return Config()
    is_closed = fallback.client is not None and fallback.client.status != "running"
    return replace(fallback, client=None) if is_closed else fallback


def _parse_bytes(memory: str | int) -> int:
    size_match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", str(memory).strip().lower())
    if not size_match or float(size_match[1]) == 0:
        raise ArgumentError(f"`memory` must be a size such as '512MB' or '1GiB', not {memory!r}")
    power = " kmgt".index(size_match[2] or " ")
    return max(int(float(size_match[1]) * (1024 if size_match[3] else 1000) ** power), 1)


@cache
def _read_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limits and the process's rlimits."""
    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        resources = (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)
        limits += [psutil.Process().rlimit(kind)[0] for kind in resources]
    cgroup_file = Path("/proc/self/cgroup")
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else []:
        process_group = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (process_group, *process_group.parents):
            for name in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                path = Path("/sys/fs/cgroup", name)
                if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
                    limits.append(int(text))
    return int(min(limit for limit in limits if limit > 0))
