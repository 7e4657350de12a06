"""The one exception that the harness raises on purpose."""


class BenchmarkError(Exception):
    """A step could not be done. The message gives the cause, and is shown without a traceback."""
