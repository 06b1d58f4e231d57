"""An interrupt, wherever it strikes, leaves no lock of the parent's held."""

import subprocess
import sys

from tests.support.fixtures import ROOT

PROGRAM = """
import signal, threading
from engine.frontend import locks

signal.signal(signal.SIGALRM, signal.default_int_handler)
leaks = 0
for n in range(2000):
    lock, event = threading.Lock(), locks.Event()
    condition = locks.Condition(lock)
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4)
        while True:
            with condition:
                event.clear()
    except KeyboardInterrupt:
        leaks += lock.locked() or event._cond._lock.locked()
print(leaks)
"""


def test_an_interrupt_leaves_no_lock_held():
    command = [sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "0\n"
