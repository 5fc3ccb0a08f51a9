import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

import woqtool
from woqtool.base.errors import InputError
from woqtool.base.option import select, take
from woqtool.base.progress import notice, status
from woqtool.base.text import describe_runtime
from woqtool.cli import options
from woqtool.cli.output import print_json, show_written
from woqtool.engines.sampling import GenerationOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH
from woqtool.tokenization.interface import MAX_PROMPT_CHARACTERS


@options.with_flags(select(GenerationOptions), options.RUNTIME, options.SPECULATION)
def generate(
    prompt: Annotated[str, typer.Option(metavar="TEXT|-", help="The text to go on from, or - for standard input.")],
    path: options.ModelPath = DEFAULT_PATH,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Write text with a checkpoint or a GGUF."""
    request = GenerationOptions(**take(given, GenerationOptions))
    request.require_chat_where_needed(request.chat)
    if prompt == "-":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
        try:
            prompt = sys.stdin.read(MAX_PROMPT_CHARACTERS + 1).removesuffix("\n")
        except UnicodeDecodeError as error:
            raise InputError("Standard input is not UTF-8 text. Save the prompt as UTF-8.") from error
    if not request.temperature and (request.top_k or request.top_p < 1 or request.min_p):
        notice("--top-k, --top-p and --min-p have no effect at temperature 0. Add --temperature to sample.")
    model = woqtool.Generator(path, **given)
    if model.has_chat_template and not request.chat:
        notice("This model has a chat template, which goes unused. To talk to it, add --chat.")
    result = model.generate(prompt, on_text=None if json else show_written, **asdict(request))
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
