"""A worker that holds a reply with no length of its own in mid-course, until it is given one.

So a test can turn a knob while the reply runs, however quick the computer is.
"""

import sys

from localmla.worker import child

HELD_AT_TOKENS = 20
COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import run_child; run_child()")


def run_child():
    from localmla.worker.loop import Loop

    has_work = Loop._has_work

    def has_work_unless_held(loop):
        replies = loop._generations.values()
        if any(not r._has_limit and len(r.sequence.output) >= HELD_AT_TOKENS for r in replies):
            loop._flush()
            return False
        return has_work(loop)

    Loop._has_work = has_work_unless_held
    child.run()
