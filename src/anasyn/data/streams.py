"""Any number of picture files, decoded by other processes while the earlier ones are in use."""

import collections
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.process import BaseProcess
from typing import cast

from anasyn.data.pictures import Decoded, read_picture

FILES_PER_TASK = 128
"""So many small files are read before another process could have started."""
TASKS_AHEAD = 8
"""For each process. It keeps them busy for as long as a batch takes to classify."""
NICENESS = 10
"""When a decoder takes the core of one of torch's threads, all the others wait for it."""


def decoded(files: Sequence[str], shape: Sequence[int], processes: int) -> Generator[Decoded]:
    """In order. Nothing here imports torch, so a process starts in a fraction of a second."""
    if processes == 1 or len(files) <= FILES_PER_TASK:
        yield from (read_picture(file, *shape) for file in files)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _follow_parent)
    starts = range(0, len(files), FILES_PER_TASK)
    tasks = (pool.submit(_read, files[n : n + FILES_PER_TASK], shape) for n in starts)
    try:
        waiting: collections.deque[Future[list[Decoded]]]
        waiting = collections.deque(itertools.islice(tasks, TASKS_AHEAD * processes))
        while waiting:
            waiting.extend(itertools.islice(tasks, 1))
            yield from waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Yield to the parent, leave Ctrl-C for it to report, and end with it even if it is killed."""

    def end() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end, daemon=True).start()
    if sys.platform != "win32":
        os.nice(NICENESS)


def _read(files: Sequence[str], shape: Sequence[int]) -> list[Decoded]:
    return [read_picture(file, *shape) for file in files]
