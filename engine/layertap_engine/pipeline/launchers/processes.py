"""One process for each GPU. They share out the parts by locking them, so a faster card takes more.

A child is this module, run as a program. multiprocessing would import the user's script again in each.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, cast

from layertap_engine.pipeline.compute import Advance
from layertap_engine.pipeline.extractor import Extractor
from layertap_engine.pipeline.run import run_parts
from layertap_engine.pipeline.waits import Waits
from layertap_engine.store.folder import StoreFolder
from layertap_engine.system.errors import LayertapError, log
from .worker import Assignment, Worker

_EXPECTED_ENDS = (0, 130, -signal.SIGTERM, -signal.SIGINT)


def run_with_children(
    extractor: Extractor, store: StoreFolder, parts: Sequence[int], devices: Sequence[str], advance: Advance
) -> Waits:
    """Work on the extractor's own device, with a child on each of `devices`. What a child leaves is done here."""
    threads = max(1, extractor.threads // (1 + len(devices)))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    children: list[subprocess.Popen[bytes]] = []
    with ThreadPoolExecutor(max(1, 2 * len(devices)), "layertap-child") as helpers:
        try:
            listeners = []
            for device in devices:
                command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
                children.append(child := subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment))
                orders = Assignment.of(store, extractor, device, threads), list(parts)
                helpers.submit(_send, cast(IO[bytes], child.stdin), orders)
                listeners.append(helpers.submit(_listen, child, device, advance))
            waits = run_parts(extractor, store, parts, advance, threads)
            if devices and (left := store.missing_parts(parts)):
                for listener in listeners:
                    listener.result()
                run_parts(extractor, store, left, advance)
        finally:
            for child in children:
                child.terminate()  # it is idle, still loading, or being interrupted with us
                child.wait()
    for child in children:
        with suppress(OSError):  # it may have died with its orders unread
            child.__exit__(None, None, None)
    return waits


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _listen(child: subprocess.Popen[bytes], device: str, advance: Advance) -> None:
    for line in cast(IO[bytes], child.stdout):
        match line.decode(errors="replace").rstrip().split(" ", 1):
            case ["done", amounts]:
                rows, tokens = amounts.split()
                advance(float(rows), int(tokens))
            case ["failed", reason]:
                log.warning("Going on without %s. %s", device, reason)
    if child.wait() not in _EXPECTED_ENDS:
        log.warning("Going on without %s, whose process died with the code %d.", device, child.returncode)


def _serve() -> None:
    assignment, parts = pickle.load(sys.stdin.buffer)

    def die_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    def tell(line: str) -> None:
        os.write(sys.stdout.fileno(), f"\n{line}\n".encode())

    threading.Thread(target=die_with_parent, daemon=True).start()
    try:
        Worker(assignment).run(parts, lambda rows, tokens: tell(f"done {rows} {tokens}"), Waits())
    except (LayertapError, OSError) as error:
        tell(f"failed {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    _serve()
