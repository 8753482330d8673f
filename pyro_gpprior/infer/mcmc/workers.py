"""Chains in parallel: in threads under XLA, and otherwise each in a fresh interpreter.

Unlike ``multiprocessing``, that never imports the user's script again, so it needs no
``__main__`` guard and works in a notebook.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import IO, Any

import cloudpickle
import pyro
import torch

from ..._util.random import seeded
from .chains import Chains, Draw, as_in_a_chain
from .compiling import agree

_COMMAND = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class CannotSend(Exception):
    """The model does not work in another process."""


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_threads(chains: Chains, num_chains: int) -> Generator[tuple[int, Draw]]:
    """Each chain's index and draws, as they arrive. Closing this stops the threads."""
    count, stop = min(num_chains, available_cores()), threading.Event()
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def work(first: int) -> None:
        try:
            for message in chains.draws(range(first, num_chains, count)):
                messages.put(message)
                if stop.is_set():
                    return
            messages.put(None)
        except BaseException as error:
            messages.put(error)

    with ThreadPoolExecutor(count) as pool:
        try:
            for first in range(count):
                pool.submit(copy_context().run, work, first)  # They share this thread's turn.
            yield from _received(messages, count)
        finally:
            stop.set()


def run_in_workers(chains: Chains, num_chains: int) -> Generator[tuple[int, Draw]]:
    """The same from processes, for a model that needs Python at every step."""
    count, threads = min(num_chains, available_cores()), torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        threads = min(threads, available_cores() // count)
    try:
        state = threads, torch.get_default_dtype(), pyro.settings.get("module_local_params")
        job = cloudpickle.dumps((state, chains, _probe(chains)))
    except Exception as error:
        raise CannotSend(error) from error
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": ""}
    # A notebook's own modules may be in the current folder, which must hide no other module.
    folders = sorted(map(str, sys.path), key=lambda folder: not Path(folder).is_absolute())
    command, pipe = [sys.executable, "-P", "-c", _COMMAND, *folders], subprocess.PIPE
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    workers = []
    try:
        for first in range(count):
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
            workers.append(worker)
            request = pickle.dumps((job, range(first, num_chains, count)))
            threading.Thread(target=_relay, args=(worker, request, messages), daemon=True).start()
        yield from _received(messages, count)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def serve() -> None:
    """A worker: reads one job, and writes draws and then ``None``, or an exception."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what an interrupt means.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The model may print.
    job, indices = pickle.load(sys.stdin.buffer)
    try:
        chains = _open(job)
        with as_in_a_chain():
            for message in chains.draws(indices):
                _send(channel, message)
        _send(channel, None)
    except Exception as error:
        error.add_note(f"In a chain's own process:\n{traceback.format_exc()}")
        _send(channel, error)


def _open(job: bytes) -> Chains:
    try:
        (threads, dtype, local_params), chains, expected = pickle.loads(job)
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)
        pyro.settings.set(module_local_params=local_params)
        found = _probe(chains)
    except Exception as error:
        raise CannotSend(repr(error)) from error
    # A module that is imported afresh lacks whatever the user has since changed in it.
    if not agree(expected, found):
        raise CannotSend("it gives another density there")
    return chains


def _probe(chains: Chains) -> float:
    at = torch.tensor(chains.starts[0]), chains.potential.first_reference
    with as_in_a_chain(), seeded(0):
        return chains.potential.with_gradient(*at)[0].item()


def _received(messages: "queue.SimpleQueue[Any]", num_senders: int) -> Generator[tuple[int, Draw]]:
    while num_senders:
        message = messages.get()
        if isinstance(message, BaseException):
            raise message
        if message is None:
            num_senders -= 1
        else:
            yield message


def _send(channel: IO[bytes], message: Any) -> None:
    channel.write(cloudpickle.dumps(message))
    channel.flush()


def _relay(worker: Any, request: bytes, messages: "queue.SimpleQueue[Any]") -> None:
    try:
        with worker.stdin, worker.stdout:
            worker.stdin.write(request)
            worker.stdin.flush()
            while isinstance(message := pickle.load(worker.stdout), tuple):
                messages.put(message)
    except Exception as error:
        message = CannotSend(f"its process ended early: {error!r}")
    messages.put(message)
