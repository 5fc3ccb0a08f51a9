import sys
from dataclasses import asdict
from typing import Annotated

import typer

from woqtool.checkpoint.reader import DEFAULT_PATH
from woqtool.cli import options
from woqtool.cli.output import print_json
from woqtool.errors import InputError
from woqtool.progress import notice, status
from woqtool.text import describe_runtime, printable


def generate(
    prompt: Annotated[str, typer.Option(metavar="TEXT|-", help="The text to go on from, or - for standard input.")],
    path: Annotated[str, typer.Argument(metavar="[CKPT]", help="A checkpoint.")] = DEFAULT_PATH,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message, with --chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="Stop after this many.")] = 128,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeatable.")] = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[float, typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int | None, typer.Option(metavar="N", help="By default a new one, which is printed.")] = None,
    compute: options.Compute = "auto",
    isa: options.Isa = None,
    threads: options.Threads = None,
    engine: options.Engine = "auto",
    device: options.Device = "cpu",
    context: options.Context = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write text with a checkpoint."""
    from woqtool.generation import MAX_PROMPT_CHARACTERS, Generator, Request

    request = Request(chat, system, max_new_tokens, temperature, top_k, top_p, seed, stop)
    if system is not None and not chat:
        raise InputError("--system is part of a chat. Add --chat.")
    if prompt == "-":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
        try:
            prompt = sys.stdin.read(MAX_PROMPT_CHARACTERS + 1).removesuffix("\n")
        except UnicodeDecodeError as error:
            raise InputError("Standard input is not UTF-8 text. Save the prompt as UTF-8.") from error
    if not temperature and (top_k or top_p < 1):
        notice("--top-k and --top-p have no effect at temperature 0. Add --temperature to sample.")
    model = Generator(path, compute=compute, isa=isa, threads=threads, engine=engine, device=device, context=context)
    if model.has_chat_template and not chat:
        notice("This model has a chat template, which goes unused. To talk to it, add --chat.")
    result = model.generate(prompt, on_text=None if json else _show, **asdict(request))
    if json:
        print_json(asdict(result))
        return
    print(flush=True)
    rate = f", {result.tokens_per_s:.1f} tokens/s" if result.tokens_per_s else ""
    seeded = "" if result.seed is None else f", seed {result.seed}"
    status(
        f"New tokens: {len(result.token_ids)}{rate}; the prompt's {result.prompt_tokens} took "
        f"{result.seconds_to_first_token:.2f} s{seeded} ({describe_runtime(result.runtime)})"
    )


def _show(text: str) -> None:
    """A model may write escape sequences, which a terminal would obey."""
    print("\t".join(map(printable, text.split("\t"))) if sys.stdout.isatty() else text, end="", flush=True)
