import logging
import sys

import pytest

from fusefleet.cli.main import main


@pytest.fixture
def fusefleet(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in `tmp_path`, and returns what it printed."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["fusefleet", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        output = capsys.readouterr()
        assert exit_.value.code == status, output.err
        return output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSEFLEET_IMAGE_CACHE", str(tmp_path / ".cache"))
    for name in ("FUSEFLEET_SERVER", "FUSEFLEET_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    loggers = map(logging.getLogger, ("uvicorn", "fusefleet", "fusefleet.api", "fusefleet.api.admission.subprocesses"))
    levels = {logger: logger.level for logger in loggers}  # which `train` and `serve` set
    yield run
    for logger, level in levels.items():
        logger.setLevel(level)
