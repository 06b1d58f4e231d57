"""Versions of threading's Condition and Event that Ctrl-C cannot leave locked.

The standard Condition acquires its lock in a Python function. KeyboardInterrupt can be raised as
that function returns, before the `with` block that would release the lock has begun. All other
threads then deadlock.
"""

import threading
from operator import attrgetter
from typing import Any


class Condition(threading.Condition):
    # Make `with` call the lock's own C methods, which KeyboardInterrupt cannot interrupt.
    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class Event(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition(threading.Lock())
