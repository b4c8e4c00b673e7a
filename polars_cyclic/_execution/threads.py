"""The thread pool for blocks, and the limit on BLAS threads."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import polars as pl
from threadpoolctl import ThreadpoolController

_MAX_THREADS = 8


def get_thread_count() -> int:
    """Return the size of Polars' pool, which POLARS_MAX_THREADS sets, up to a maximum."""
    return min(pl.thread_pool_size(), _MAX_THREADS)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order, with at most one more call pending than there are threads."""
    count = get_thread_count()
    with ThreadPoolExecutor(count) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _SerialBlas:
    """Limit BLAS to one thread. More gain nothing on narrow designs, and spin while Polars runs.

    The limit is process-wide, so it is reference-counted across concurrent fits.
    """

    def __init__(self) -> None:
        self._lock, self._active_count, self._limit = threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._active_count:
                self._limit.enter_context(_find_blas_libraries().limit(limits=1))
            self._active_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                if not self._active_count:
                    self._limit.close()


@cache
def _find_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


limit_blas_threads = _SerialBlas()
