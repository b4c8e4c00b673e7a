"""Temporary files for the tables, values and arrays that exceed the memory budget."""

import errno
import itertools
import math
import mmap
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._errors import CyclicError
from polars_cyclic._execution.config import Config
from polars_cyclic._execution.temporary_directory import PrivateDirectory

_ALIGNMENT = 64
# An array is spilled if it exceeds both this fraction of the budget and this size.
_ARRAY_BUDGET_FRACTION = 1 / 32
_MIN_SPILLED_ARRAY_BYTES = 1 << 10


class SpillDirectory:
    """The directory is created on first use, and removed by `close`."""

    def __init__(self, config: Config) -> None:
        self._parent = config.temp_dir
        self._max_array_bytes = max(
            config.budget * _ARRAY_BUDGET_FRACTION, _MIN_SPILLED_ARRAY_BYTES
        )
        self._directory: PrivateDirectory | None = None
        self._file_numbers = itertools.count()
        self._lock = threading.Lock()

    @property
    def is_used(self) -> bool:
        return self._directory is not None

    def close(self) -> None:
        if self._directory is not None:
            self._directory.remove_tree()
            self._directory = None

    def create_path(self) -> Path:
        with self._lock, translate_disk_errors():
            self._directory = self._directory or PrivateDirectory(self._parent)
            return self._directory.path / str(next(self._file_numbers))

    def remove_file(self, path: Path) -> None:
        with suppress(OSError):  # Windows cannot delete a mapped file.
            path.unlink()

    def allocate_zeros(self, shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
        """Return an array of zeros: in memory if it is small, and otherwise memory-mapped."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self._max_array_bytes:
            return np.zeros(shape, dtype)
        with translate_disk_errors(), tempfile.TemporaryFile(dir=self.create_path().parent) as file:
            # Reserve the space now: writing a mapped page to a full disk raises SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                for start in range(0, size, 1 << 24):
                    file.write(bytes(min(1 << 24, size - start)))
                file.flush()
            mapping = mmap.mmap(file.fileno(), size, trackfd=False)
        return np.frombuffer(mapping, dtype).reshape(shape)

    def store_array(self, values: Array) -> Array:
        """Return `values`, memory-mapped unless small. For arrays that accumulate by block."""
        result: Array = (
            values
            if values.nbytes * 64 <= self._max_array_bytes
            else self.write_value(values).load()
        )
        return result

    def write_value(self, value: Any) -> SpilledValue:
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        path, spans = self.create_path(), []
        with translate_disk_errors(), path.open("wb") as file:
            for part in [memoryview(header), *(buffer.raw() for buffer in buffers)]:
                spans.append((file.tell(), file.tell() + part.nbytes))
                file.write(part)
                file.write(bytes(-part.nbytes % _ALIGNMENT))
        return SpilledValue(path=path, spans=spans)


@dataclass(frozen=True, kw_only=True)
class SpilledValue:
    """A pickled value on disk. Its arrays are mapped, so a pass reads only those that it uses."""

    path: Path
    spans: Sequence[tuple[int, int]]

    def load(self) -> Any:
        with self.path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
        header, *buffers = (data[start:stop] for start, stop in self.spans)
        return pickle.loads(header, buffers=buffers)


class SpilledTables:
    """One block's rows of several tables, appended to one file as Arrow IPC streams."""

    def __init__(self, path: Path, schemas: Sequence[pl.Schema]) -> None:
        self.path, self.row_count = path, 0
        self._schemas = schemas
        self._parts: list[tuple[int, int]] = []

    def append(self, table_index: int, rows: pl.DataFrame) -> None:
        data = rows.write_ipc_stream(None).getbuffer()
        with translate_disk_errors(), self.path.open("ab") as file:
            file.write(data)
        self._parts.append((table_index, data.nbytes))
        self.row_count += rows.height

    def iter_batches(self, batch_size: float) -> Iterator[tuple[int, pl.DataFrame]]:
        """Yield table indices and rows in the order appended, merged to `batch_size` rows."""
        if not self._parts:
            return
        with self.path.open("rb") as file:
            for table_index, parts in itertools.groupby(self._parts, lambda part: part[0]):
                frames, row_count = [], 0
                for _, byte_count in parts:
                    frames.append(pl.read_ipc_stream(file.read(byte_count)))
                    row_count += frames[-1].height
                    if row_count >= batch_size:
                        yield table_index, pl.concat(frames, rechunk=True)
                        frames, row_count = [], 0
                if frames:
                    yield table_index, pl.concat(frames, rechunk=True)

    def load(self) -> tuple[pl.DataFrame, ...]:
        """Return the tables, each of which must have been appended without interruption."""
        tables = dict(self.iter_batches(math.inf))
        return tuple(
            tables[index] if index in tables else pl.DataFrame(schema=schema)
            for index, schema in enumerate(self._schemas)
        )


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "the disk is full" if is_disk_full else error
        raise CyclicError(
            f"could not spill to the temporary directory: {cause}",
            "choose another directory with cy.Config(temp_dir=...), or raise `memory`",
            code="io_error",
        ) from error
