"""Objects that live in processes of their own, so that a crash, a hang or spinning threads touch nothing else."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any


class WorkerError(Exception):
    pass


def _serve(pipe: Connection, kind: type, arguments: tuple[Any, ...]) -> None:
    try:
        target = kind(*arguments)
        pipe.send((True, None))
        while True:
            pipe.send((True, getattr(target, pipe.recv())()))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception as error:
        traceback.print_exc(limit=-3)
        pipe.send((False, f"{type(error).__name__}: {error}"))


class Worker:
    """Starts making `kind(*arguments)` at once. After a failure, every call raises the same error."""

    def __init__(self, timeout: float, kind: type, *arguments: Any) -> None:
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # which tidies up after a killed worker
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, arguments))
        self._process.start()
        theirs.close()
        self._timeout = timeout
        self._deadline: float | None = time.monotonic() + timeout
        self._failure: str | None = None

    def wait(self) -> None:
        """Waits until the object is made or has failed."""
        if self._deadline is not None:
            self._receive(self._deadline - time.monotonic())
            self._deadline = None

    def call(self, method: str) -> Any:
        self.wait()
        result = None
        if self._failure is None:
            self._signal(signal.SIGCONT)
            with contextlib.suppress(OSError):  # if it has died, receiving reports that
                self._pipe.send(method)
            result = self._receive(self._timeout)
        if self._failure is not None:
            raise WorkerError(self._failure)
        return result

    def pause(self) -> None:
        """Stops its threads until the next call."""
        self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def _receive(self, timeout: float) -> Any:
        try:
            ok, result = self._pipe.recv() if self._pipe.poll(max(timeout, 0)) else (False, "timed out")
        except (EOFError, OSError):
            self._process.join(5)
            ok, result = False, f"died with status {self._process.exitcode}"
        if not ok:
            self._failure = result
            self.close()
        return result
