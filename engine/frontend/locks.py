"""These are threading's Condition and Event, which Ctrl-C cannot leave locked.

A Condition takes its lock in a Python function. KeyboardInterrupt can strike as that returns,
before the `with` block that would release the lock has begun, and all other threads then hang.
"""

import threading
from operator import attrgetter
from typing import Any


class Condition(threading.Condition):
    # `with` thus calls the lock's own methods, which are C, and are not interrupted.
    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class Event(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition(threading.Lock())
