"""End the process promptly and cleanly on Ctrl-C, or on the SIGTERM that a scheduler sends."""

import os
import signal
import sys
import threading

GRACE_SECONDS = 3


class Terminated(KeyboardInterrupt):
    """SIGTERM unwinds the work just as Ctrl-C does."""


def stop_on_signals() -> None:
    """This touches the whole process, so only the command line calls it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as a shell sets it for a job in the background
            signal.signal(number, _stop)


def _stop(number: int, frame: object) -> None:
    timer = threading.Timer(GRACE_SECONDS, _give_up, [128 + number])
    timer.daemon = True
    timer.start()
    raise Terminated if number == signal.SIGTERM else KeyboardInterrupt


def _give_up(code: int) -> None:
    """A thread may wait a minute for a server that has stalled. Stores survive a kill, so it is not waited for."""
    from layertap_engine.system.publish import remove_live_drafts

    remove_live_drafts()
    sys.stderr.flush()
    os._exit(code)
