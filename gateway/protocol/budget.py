"""The time that a check may take on the event loop, before it is moved to a worker process.

Even a small message can be slow to check, as with an elaborate schema or a path in a huge folder. So a check
that may be slow is started under a budget, and its loops call `check`. If that raises OverBudget, the check
is run again from the start in a worker, where there is no budget.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

SECONDS = 0.005
"""Of processor time, so that a busy host does not send every check to a worker."""
UNCOUNTED_SECONDS = 0.002
"""Reading processor time is a system call, so the count begins only after this long."""


class OverBudget(Exception):
    """The work must be done in a worker instead."""


class Budget(threading.local):
    """Limits the functions that it runs. Outside of `run` nothing is limited."""

    counted_from = math.inf
    """Until this time on the monotonic clock, `check` need not be called."""
    _deadline = 0.0

    def run(self, function: Callable[[*Arguments], T], arguments: tuple[*Arguments]) -> T:
        """Returns `function(*arguments)`, or raises OverBudget."""
        self.counted_from, self._deadline = time.monotonic() + UNCOUNTED_SECONDS, 0.0
        try:
            return function(*arguments)
        finally:
            self.counted_from = math.inf

    def check(self) -> None:
        if time.monotonic() > self.counted_from:
            self._deadline = self._deadline or time.thread_time() + SECONDS
            if time.thread_time() > self._deadline:
                raise OverBudget

    def use_up(self) -> None:
        """Call it before a slow operation that cannot be interrupted."""
        if self.counted_from != math.inf:
            self.counted_from = self._deadline = -1
            raise OverBudget


budget = Budget()
