"""The conversion's log file, which also takes the libraries' messages off the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantline.errors import QuantlineError
from quantline.files import unwritable
from quantline.report.console import escaped

_LOGGERS = ("quantline", "onnx_ir", "onnxscript")


class _QuietHandler(logging.FileHandler):
    """Ignores write errors. A full disk is reported once, by the output that it stops."""

    def handleError(self, record: logging.LogRecord) -> None:
        return

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _PlainFormatter(logging.Formatter):
    """A log is read in a terminal, which would obey the escapes in a node's name."""

    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that a line break in a name cannot pass for a new entry.
        return escaped(super().format(record)).replace("\n", "\n    ")


@contextmanager
def logging_to(path: Path | None, level_name: str) -> Iterator[None]:
    """Append to the log, so that a failed run leaves the account of earlier ones."""
    handler: logging.Handler = logging.NullHandler()
    if path is not None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            handler = _QuietHandler(path, encoding="utf-8")
        except OSError as error:
            raise unwritable(path, error) from error
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    own = logging.getLogger(_LOGGERS[0])
    level = own.level
    own.setLevel(level_name.upper())
    for name in _LOGGERS:
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    except Exception as error:
        own.error("%s", error, exc_info=not isinstance(error, QuantlineError))
        raise
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeHandler(handler)
        own.setLevel(level)
        handler.close()
