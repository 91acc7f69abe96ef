"""The entry point: notices to standard error, and every expected failure as one line and an exit code."""

import logging
import sys
from typing import NoReturn

import click

from layertap_engine.system.errors import InputError, LayertapError, log
from .commands import commands


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


def main(arguments: list[str] | None = None) -> None:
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
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        sys.exit(130)
    finally:
        log.removeHandler(notices)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(f"Error: {' '.join(message.splitlines())}", err=True)
    sys.exit(code)
