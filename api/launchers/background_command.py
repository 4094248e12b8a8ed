"""Commands that may hang, run so that the scheduler never waits for one."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CommandResult:
    ok: bool
    output: str  # standard output if it went well, and else why not


class BackgroundCommand:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._result: CommandResult | None = None
        # Files, since an unread pipe would fill, and one that a grandchild holds would never end.
        self._output, self._errors = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._errors,
            env=environment,
            start_new_session=True,  # with no terminal, ssh cannot ask for a password
        )

    def abandon(self) -> None:
        self._deadline = 0
        self.result()

    def result(self) -> CommandResult | None:
        """None until it has ended."""
        if self._result is None and (self._process.poll() is not None or time.monotonic() > self._deadline):
            status = self._process.poll()
            if status is None:
                os.killpg(self._process.pid, signal.SIGKILL)  # with what a wrapper script has started
            self._process.wait()
            with self._output, self._errors:
                file = self._output if status == 0 else self._errors
                file.seek(0)
                text = file.read(1 << 16).decode(errors="replace").strip()
            silence = f"no answer in {self._seconds:g} s" if status is None else f"exit status {status}"
            self._result = CommandResult(status == 0, text if status == 0 else text or silence)
        return self._result
