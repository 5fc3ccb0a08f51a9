"""The `woq` program: its commands, and how errors become messages and exit codes."""

import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from woqtool.base.errors import InputError, WoqError, explain
from woqtool.base.progress import logger, stderr
from woqtool.base.text import for_terminal
from woqtool.cli import bench, options
from woqtool.cli.chat import chat
from woqtool.cli.convert import export, import_
from woqtool.cli.diagnose import diagnose
from woqtool.cli.doctor import doctor
from woqtool.cli.eval import evaluate
from woqtool.cli.generate import generate
from woqtool.cli.init import init
from woqtool.cli.inspect import inspect
from woqtool.cli.output import print_json, say
from woqtool.cli.quantize import quantize
from woqtool.cli.run import run as run_recipe
from woqtool.cli.serve import serve

COMMANDS = (quantize, evaluate, inspect, generate, chat, serve, init, run_recipe, diagnose, export, import_, doctor)
RENAMED = {"evaluate": "eval", "import_": "import"}  # Every other command has its function's name.
INTERRUPTED = 130

app = typer.Typer(
    add_completion=False,
    rich_markup_mode="markdown",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command(RENAMED.get(command.__name__))(command)
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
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
        return app(list(arguments), prog_name="woq", standalone_mode=False) or 0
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
