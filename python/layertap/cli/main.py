"""The program's entry point. It sends notices to standard error, and turns each expected failure or signal into one
line and an exit code.
"""

import io
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

import click

from layertap_engine.system.errors import InputError, LayertapError, log, printable
from .commands import commands

_GRACE_SECONDS = 3
"""How long the work may take to unwind after a signal."""
_signals_received: list[int] = []


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


def main(arguments: list[str] | None = None) -> None:
    """Run one command. Without `arguments`, read them from `sys.argv`, and handle the process's signals too."""
    if arguments is None:
        _stop_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The output's encoding may lack some of the letters to be printed.
        sys.stdout.reconfigure(errors="backslashreplace")
    notices = _NoticeHandler()
    log.addHandler(notices)
    log.setLevel(logging.INFO)
    try:
        commands.main(arguments, prog_name="layertap", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        message = " ".join(error.format_message().split())
        _fail(message + ("" if message.endswith((".", "?", ")")) else ".") + hint, 2)
    except InputError as error:
        _fail(str(error), 2)
    except (LayertapError, OSError) as error:
        _fail(str(error), 1)
    except (Exception, KeyboardInterrupt) as stop:
        # A library may swallow the interrupt and then fail in another way, as the compiler does.
        if not (_signals_received or isinstance(stop, click.Abort | KeyboardInterrupt)):
            raise
        click.echo("Interrupted.", err=True)
        sys.exit(128 + (_signals_received[0] if _signals_received else signal.SIGINT))
    finally:
        log.removeHandler(notices)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(code)


def _stop_on_signals() -> None:
    """End the process promptly and cleanly on Ctrl-C, or on the SIGTERM that a scheduler sends."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # A shell makes a background job ignore Ctrl-C.
            signal.signal(number, _on_signal)


def _on_signal(number: int, frame: object) -> None:
    _signals_received.append(number)
    timer = threading.Timer(_GRACE_SECONDS, _exit_now, [128 + number])
    timer.daemon = True
    timer.start()
    raise KeyboardInterrupt


def _exit_now(code: int) -> None:
    """Exit without waiting for threads, since one may wait a minute for a stalled server. Stores survive a kill."""
    from layertap_engine.system.files import remove_live_drafts

    remove_live_drafts()
    sys.stderr.flush()
    os._exit(code)
