"""Ordered parallel maps: on threads for work that releases the interpreter lock, and in processes for the rest."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from queue import SimpleQueue

_MAX_WORKERS = 8  # beyond this, contention for the interpreter lock cancels the gain
_PROCESS_QUEUE_DEPTH = 4  # enough items to occupy this process while the others start
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


def get_cpu_count() -> int:
    """Return the number of cores that this process may use, which on a cluster is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_max_workers() -> int:
    return min(get_cpu_count(), _MAX_WORKERS)


def prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], workers: int | None = None, queue_depth: int = 2
) -> Generator[R]:
    """Yield `function(item)` in order, computed on threads. At most `queue_depth` * `workers` results wait."""
    import cv2

    cv2.setNumThreads(1)  # its own threads would compete for the same cores
    workers = workers or get_max_workers()
    pending: deque[Future[R]] = deque()
    executor = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > queue_depth * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def map_in_processes[T, R](function: Callable[[T], R], items: Iterable[T], process_count: int) -> Generator[R]:
    """Yield `function(item)` in order, computed in this process and in `process_count` - 1 new interpreters.

    `function`, items and results must be picklable.

    `multiprocessing` would either fork a process that has threads or import the user's script again, which reruns a
    script without a `__main__` guard. These workers import only `function`, and exit when their parent does.
    """
    environment = os.environ | _SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-c", f"from {__name__} import _serve_requests; _serve_requests()"]
    idle_workers: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()  # None is this process

    def call_worker(item: T) -> R:
        worker = idle_workers.get()
        if worker is None:
            try:
                return function(item)
            finally:
                idle_workers.put(None)
        assert worker.stdin and worker.stdout
        try:
            if worker.poll() is None:
                worker.stdin.write(pickle.dumps((function, item)))
                worker.stdin.flush()
            result, error = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as cause:
            worker.kill()
            raise OSError(f"A worker process exited with code {worker.wait()}; memory may have run out") from cause
        finally:
            idle_workers.put(worker)
        if error:
            raise error
        return result

    with ExitStack() as stack:
        for _ in range(process_count - 1):
            # In a session of its own, a worker does not receive the terminal's Ctrl-C.
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
            )
            idle_workers.put(stack.enter_context(worker))
        idle_workers.put(None)
        yield from stack.enter_context(closing(prefetch(call_worker, items, process_count, _PROCESS_QUEUE_DEPTH)))


def _serve_requests() -> None:
    """Answer each pickled (function, item) on stdin with a pickled (result, error), until stdin is closed."""
    reply: tuple[object, Exception | None]
    with os.fdopen(sys.stdin.fileno(), "rb") as requests, os.fdopen(os.dup(sys.stdout.fileno()), "wb") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library that prints must not corrupt the replies
        while requests.peek(1):
            function, item = pickle.load(requests)
            try:
                reply = function(item), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()
