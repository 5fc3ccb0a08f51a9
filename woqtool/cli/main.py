"""The `woq` program: its commands, and how errors become messages and exit codes."""

import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated, NoReturn

import typer

from woqtool.base.errors import InputError, WoqError, explain
from woqtool.base.progress import logger, stderr
from woqtool.base.text import for_terminal
from woqtool.cli import options
from woqtool.cli.output import print_json, say

# Each command's module under `cli`, and its function or its group of commands there.
COMMANDS = {
    "quantize": ("quantize", "quantize"),
    "eval": ("eval", "evaluate"),
    "inspect": ("inspect", "inspect"),
    "generate": ("generate", "generate"),
    "chat": ("chat", "chat"),
    "serve": ("serve", "serve"),
    "init": ("init", "init"),
    "run": ("run", "run"),
    "diagnose": ("diagnose", "diagnose"),
    "export": ("convert", "export"),
    "import": ("convert", "import_"),
    "doctor": ("doctor", "doctor"),
    "bench": ("bench", "app"),
}
INTERRUPTED = 130


def program(wanted: str = "") -> typer.Typer:
    """Returns the program. If `wanted` is a command, it is the only one, since the others are slow to import."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode="markdown",
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(invoke_without_command=True)(root)
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module, attribute = COMMANDS[name]
        command = getattr(import_module(f"woqtool.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: options.Debug = False,
) -> None:
    """Quantize a language model's weights, run them on woq's kernels, and prove that accuracy held."""
    if version:
        say(f"woq {metadata.version('woqtool')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(for_terminal(record.getMessage()), style="yellow")


def run(arguments: Sequence[str]) -> int:
    notices = _Notices()
    logger.addHandler(notices)
    logger.propagate = False
    try:
        return program(*arguments[:1])(list(arguments), prog_name="woq", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        if "--debug" in arguments:
            traceback.print_exc()
        explained = _explain(error)
        stderr.print(for_terminal(f"Error: {explained}"), style="red")
        if "--json" in arguments:
            print_json({"error": str(explained), "exit_code": explained.exit_code, **explained.details})
        return explained.exit_code
    finally:
        logger.removeHandler(notices)
        logger.propagate = True


def _explain(error: Exception) -> WoqError:
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", "woq")
        return InputError(f"{error.format_message()} See `{command} --help`.")
    return explain(error)


def main() -> NoReturn:
    if "--debug" not in sys.argv:  # The libraries are kept quiet.
        for name in ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY"):
            os.environ.setdefault(name, "error")
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that partial files are removed
    sys.exit(run(sys.argv[1:]))
