"""Turn Ctrl-C and SIGTERM into a KeyboardInterrupt, at a point where it can propagate."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY_INTERVAL_SECONDS = 0.01


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """A signal keeps any handler that the process has set: submitit ignores SIGTERM in order to requeue."""
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    replaced = {number: handler for number, handler in defaults.items() if signal.getsignal(number) == handler}
    for number in replaced:
        signal.signal(number, _raise_interrupt)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """LLVM calls Python through ctypes, which would discard the exception and leave the compiler inconsistent."""
    if not any(caller.f_globals.get("__name__", "").startswith("llvmlite.binding") for caller, _ in walk_stack(frame)):
        raise KeyboardInterrupt
    threading.Timer(_RETRY_INTERVAL_SECONDS, signal.raise_signal, [signal_number]).start()
