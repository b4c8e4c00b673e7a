"""The spill directory: its permissions, its removal and its resources."""

import errno
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

import polars_cyclic as cy
from polars_cyclic._execution.blocks import LocalBlocks
from polars_cyclic._execution.spill import SpillDirectory
from tests.execution.helpers import scan_history

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")

SPILLING_PROGRAM = """
import sys, threading, time
from polars_cyclic._execution.temporary_directory import PrivateDirectory

def spill():
    (PrivateDirectory(sys.argv[1]).path / "rows").write_text("pump 1")
    print(flush=True)
    for _ in range(600):
        time.sleep(0.1)

spill() if sys.argv[2] == "main" else threading.Thread(target=spill).start()
"""


@posix_only
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_spill_directory_has_mode_700_and_is_removed_on_exception(
    data_directory, tmp_path, monkeypatch, error
):
    def raise_interrupt(*_, **__):
        (directory,) = tmp_path.iterdir()
        assert any(directory.iterdir())
        assert directory.stat().st_mode & 0o777 == 0o700
        raise error

    monkeypatch.setattr(LocalBlocks, "transform", raise_interrupt)
    handler = signal.getsignal(signal.SIGTERM)
    with cy.Config(memory=60_000, temp_dir=tmp_path), pytest.raises(error):
        scan_history(data_directory).fit_rate(["x"], cycle=1)
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == handler


@posix_only
@pytest.mark.parametrize(
    ("name", "thread"), [("SIGTERM", "main"), ("SIGTERM", "other"), ("SIGKILL", "main")]
)
def test_spill_directory_is_removed_when_process_is_killed(tmp_path, name, thread):
    command = [sys.executable, "-c", SPILLING_PROGRAM, tmp_path, thread]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as child:
        child.stdout.readline()
        assert list(tmp_path.glob("*/rows"))
        child.send_signal(getattr(signal, name))
    assert child.returncode == -getattr(signal, name)
    # Only the handler runs before the process ends; the watchdog runs afterwards.
    deadline = time.monotonic() + (0 if (name, thread) == ("SIGTERM", "main") else 30)
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not list(tmp_path.iterdir())


@posix_only
def test_mapped_arrays_hold_no_file_descriptors():
    with closing(SpillDirectory(cy.Config(memory=1))) as spill:
        spill.create_path()
        descriptor_count = psutil.Process().num_fds()
        arrays = [spill.store_array(np.arange(200.0)) for _ in range(50)]
        arrays += [spill.allocate_zeros((200,)) for _ in range(50)]
        assert not any(array.flags.owndata for array in arrays)
        assert psutil.Process().num_fds() < descriptor_count + 10
        assert sum(array.sum() for array in arrays) == 50 * 19_900


def test_full_disk_is_named(data_directory, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", raise_disk_full, raising=False)
    with (
        cy.Config(memory=20_000, temp_dir=tmp_path),
        pytest.raises(cy.CyclicError, match="disk is full"),
    ):
        scan_history(data_directory).fit_rate(["x"], cycle=1, ties="efron")
    assert not list(tmp_path.iterdir())
