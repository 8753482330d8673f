"""Hold back a request to stop until the step in hand is whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred_signals(*, termination: bool, at_once: bool = False) -> Iterator[list[int]]:
    """The signals that have arrived. A second interrupt acts at once, and SIGTERM on leaving.

    With ``at_once``, each raises ``KeyboardInterrupt`` as it comes.
    """
    arrived: list[int] = []

    def note(number: int, frame: Any) -> None:
        arrived.append(number)
        if at_once or (number == signal.SIGINT and arrived.count(number) > 1):
            raise KeyboardInterrupt

    usual: dict[int, Any] = {signal.SIGINT: signal.default_int_handler}
    if termination:
        usual[signal.SIGTERM] = signal.SIG_DFL
    is_main = threading.current_thread() is threading.main_thread()
    # A handler of the user's own stays in charge.
    taken = [n for n, handler in usual.items() if is_main and signal.getsignal(n) is handler]
    for number in taken:
        signal.signal(number, note)
    try:
        yield arrived
    finally:
        for number in taken:
            signal.signal(number, usual[number])
        if signal.SIGTERM in arrived:
            signal.raise_signal(signal.SIGTERM)
