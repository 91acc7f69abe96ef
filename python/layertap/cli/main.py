"""The entry point: notices to standard error, and every expected failure as one line and an exit code."""

import io
import logging
import sys
from typing import NoReturn

import click

from layertap_engine.system.errors import InputError, LayertapError, log, printable
from .commands import commands
from .stopping import Terminated, stop_on_signals


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


def main(arguments: list[str] | None = None) -> None:
    """Without `arguments`, it takes the process to be its own."""
    if arguments is None:
        stop_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file may be in an encoding that lacks some letters
        sys.stdout.reconfigure(errors="backslashreplace")
    log.addHandler(notices := _Notices())
    log.setLevel(logging.INFO)
    try:
        commands.main(arguments, prog_name="layertap", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        _fail(error.format_message() + hint, 2)
    except InputError as error:
        _fail(str(error), 2)
    except (LayertapError, OSError) as error:
        _fail(str(error), 1)
    except (click.Abort, KeyboardInterrupt) as stop:
        click.echo("Interrupted.", err=True)
        sys.exit(143 if isinstance(stop.__cause__ or stop, Terminated) else 130)
    finally:
        log.removeHandler(notices)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(code)
