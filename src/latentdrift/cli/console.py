"""Error messages that start on their own line, even after a progress bar."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, BinaryIO, NoReturn, TextIO


class LineTrackingStream:
    """A proxy for a text stream that records whether its last line is unterminated."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.has_open_line = False

    def write(self, text: str) -> int:
        if text:
            self.has_open_line = not text.endswith("\n")
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def reserve_standard_output() -> Iterator[BinaryIO]:
    """Yield standard output, and send the log and everything that is printed to standard error instead."""
    stdout = sys.stdout
    handlers = [
        handler
        for handler in logging.root.handlers
        if isinstance(handler, logging.StreamHandler) and handler.stream is stdout
    ]
    for handler in handlers:
        handler.setStream(sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            yield stdout.buffer
    finally:
        for handler in handlers:
            handler.setStream(stdout)


def terminate_open_line() -> None:
    if isinstance(sys.stderr, LineTrackingStream) and sys.stderr.has_open_line:
        print(file=sys.stderr, flush=True)


def format_error(error: BaseException) -> str:
    """Return the error's message on one line."""
    return " ".join(str(error).split())


def exit_with_error(message: str, exit_code: int = 1) -> NoReturn:
    terminate_open_line()
    print(f"latentdrift: error: {message}", file=sys.stderr)
    sys.exit(exit_code)
