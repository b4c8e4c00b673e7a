"""A private temporary directory that is removed however the process ends."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType

# The watchdog's input closes when this process ends, even by SIGKILL.
_WATCHDOG_PROGRAM = """
import _signal, sys
_signal.signal(_signal.SIGTERM, _signal.SIG_IGN)
sys.stdin.read()
import shutil
shutil.rmtree(sys.argv[1], ignore_errors=True)
"""

_OPEN_DIRECTORIES: set[PrivateDirectory] = set()


class PrivateDirectory:
    """A directory with mode 700.

    A SIGTERM handler removes it before the process ends. Python can install one only from the
    main thread, and SIGKILL has none, so a watchdog process also removes it afterwards.
    """

    def __init__(self, parent: str | os.PathLike[str] | None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="polars-cyclic-", dir=parent))
        self.process_id = os.getpid()
        self._watchdog = _start_watchdog(self.path)
        _OPEN_DIRECTORIES.add(self)
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _handle_sigterm)

    def remove_tree(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        _OPEN_DIRECTORIES.discard(self)
        if self._watchdog is not None:
            with self._watchdog:
                self._watchdog.kill()
        is_installed = signal.getsignal(signal.SIGTERM) is _handle_sigterm
        if is_installed and not _OPEN_DIRECTORIES and _is_main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _start_watchdog(path: Path) -> subprocess.Popen[bytes] | None:
    # A frozen program's executable is not an interpreter.
    if sys.executable and not getattr(sys, "frozen", False):
        with suppress(OSError):
            return subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WATCHDOG_PROGRAM, path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
    return None


def _handle_sigterm(number: int, _: FrameType | None) -> None:
    for directory in list(_OPEN_DIRECTORIES):
        if directory.process_id == os.getpid():  # A forked child must leave its parent's files.
            shutil.rmtree(directory.path, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process ignores the default action.


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
