"""Run a command under limits, and print its wall time and peak memory as JSON.

A child's peak memory starts from its parent's, even across exec. So conversions are started from
this small process, not from the harness, which holds whole models.
"""

import argparse
import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

CHECK_EVERY_SECONDS = 0.5  # listing processes takes time from the conversion being measured
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Watchdog(threading.Thread):
    """Kills a process and its descendants when they pass a limit, and remembers which."""

    def __init__(self, pid: int, seconds: float, memory_bytes: int) -> None:
        super().__init__(daemon=True)
        self._process = psutil.Process(pid)
        self._seconds, self._memory_bytes = seconds, memory_bytes
        self.cause: str | None = None

    def run(self) -> None:
        deadline = time.monotonic() + self._seconds
        while self.cause is None:
            time.sleep(CHECK_EVERY_SECONDS)
            if time.monotonic() > deadline:
                self.cause = f"passed the time limit of {self._seconds:g} s"
            elif self._resident_bytes() > self._memory_bytes:
                self.cause = f"passed the memory limit of {self._memory_bytes / 1e9:.1f} GB"
        self.kill()

    def kill(self) -> None:
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def _resident_bytes(self) -> int:
        total = 0
        for process in self._family():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("memory_bytes", type=int)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()

    started = time.perf_counter()
    output_to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]  # stdout is kept for the figures
    command = arguments.command
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=output_to_stderr)
    watchdog = Watchdog(pid, arguments.seconds, arguments.memory_bytes)
    for interruption in signal.SIGINT, signal.SIGTERM:
        signal.signal(interruption, lambda *_: watchdog.kill())
    watchdog.start()
    _, status, usage = os.wait4(pid, 0)
    figures = {
        "seconds": time.perf_counter() - started,
        "peak_bytes": usage.ru_maxrss * MAXRSS_UNIT,
        "exit_status": os.waitstatus_to_exitcode(status),
        "stopped_because": watchdog.cause,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
