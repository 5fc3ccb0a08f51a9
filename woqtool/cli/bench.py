import itertools
import re
from typing import Annotated, Any

import typer

from woqtool.base.errors import InputError
from woqtool.base.option import require, take, whole
from woqtool.base.text import describe_runtime, human_bytes
from woqtool.cli import options
from woqtool.cli.output import print_facts, print_json, print_table, say
from woqtool.engines.speculation.options import SpeculationOptions
from woqtool.pipeline.settings import QuantizeSettings
from woqtool.runtime.options import RuntimeOptions
from woqtool.storage.checkpoint.reader import DEFAULT_PATH

# (K, N) of an attention projection, and of the MLP's up and down projections.
SHAPES = {
    "135m": [(576, 576), (576, 1536), (1536, 576)],
    "1b": [(2048, 2048), (2048, 5632), (5632, 2048)],
    "7b": [(4096, 4096), (4096, 11008), (11008, 4096)],
}
SHORTEST_SIDE = 256  # A smaller matrix would need too many copies to fill the CPU's cache.
LONGEST_SIDE = 2**18

app = typer.Typer(help="Time the kernels, or a whole model.", no_args_is_help=False)


def _several(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{description} Separate several with commas.")


def _values(text: str) -> list[Any]:
    return list(dict.fromkeys(whole().read(part) for part in text.split(",")))


def _shapes(name: object) -> list[tuple[int, int]]:
    if name in SHAPES:
        return SHAPES[str(name)]
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", str(name))
    if not sides or not all(SHORTEST_SIDE <= int(side) <= LONGEST_SIDE for side in sides.groups()):
        raise InputError(
            f"--shape must be {', '.join(SHAPES)}, or KxN with sides from {SHORTEST_SIDE} to {LONGEST_SIDE:,}, "
            f"not {name!r}."
        )
    return [(int(sides[1]), int(sides[2]))]


@app.command()
@options.with_flags(options.KERNELS)
def gemm(
    shape: Annotated[str, _several("135m|1b|7b|KxN", "A model's layer shapes, or one shape.")] = "135m,1b,7b",
    rows: Annotated[str, _several("M", "Rows of activations.")] = "1,4,16,64,512",
    bits: Annotated[str, _several("2|3|4|8", "The weights' width.")] = "4",
    scheme: Annotated[str, _several("asym|sym", "The weights' scheme.")] = "asym",
    group_size: Annotated[str, _several("auto|N|channel", "The weights' groups.")] = "auto",
    compute: Annotated[str, _several("auto|int8|bf16|fp32", "The arithmetic.")] = "auto",
    device: Annotated[str, _several("cpu|sycl|sycl:N", "Where the product runs.")] = "cpu",
    repeats: Annotated[int, typer.Option(metavar="N", help="Rounds, of which the median counts.")] = 5,
    peers: Annotated[bool, typer.Option(help="Time torch and ONNX Runtime too.")] = True,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Time the products against this machine's limits, torch and ONNX Runtime."""
    require("--repeats", repeats, whole())
    for m in _values(rows):
        require("--rows", m, whole(most=LONGEST_SIDE))
    shapes = list(dict.fromkeys(side for name in _values(shape) for side in _shapes(name)))
    settings = [QuantizeSettings(*chosen) for chosen in itertools.product(*map(_values, (bits, scheme, group_size)))]
    runtimes = [RuntimeOptions(name, device=where, **given) for name in _values(compute) for where in _values(device)]

    from woqtool.bench.gemm import run

    report = run(shapes, _values(rows), settings, runtimes, repeats, peers)
    if json:
        print_json(report)
    else:
        _print_gemm(report)


@app.command()
@options.with_flags(options.RUNTIME, options.SPECULATION)
def model(
    path: options.ModelPath = DEFAULT_PATH,
    prompt_tokens: Annotated[int, typer.Option(metavar="N", help="The length of the prefill.")] = 512,
    new_tokens: Annotated[int, typer.Option(metavar="N", help="Tokens to decode after it.")] = 64,
    repeats: Annotated[int, typer.Option(metavar="N", help="Rounds, of which the median counts.")] = 3,
    sequences: Annotated[int, typer.Option(metavar="N", help="How many run at once. Rates are their sum.")] = 1,
    json: options.Json = False,
    debug: options.Debug = False,
    **given: Any,
) -> None:
    """Time prefill and decode, and measure the peak memory."""
    from woqtool.bench.model import run

    speculation = SpeculationOptions(**take(given, SpeculationOptions))
    found = run(path, RuntimeOptions(**given), speculation, prompt_tokens, new_tokens, repeats, sequences)
    if json:
        print_json(found)
        return
    peak = human_bytes(found["peak_memory_bytes"])
    share = f"{found['decode_bytes_per_s'] / 1e9:.1f} GB/s"
    if found["decode_share_of_bandwidth"] is not None:
        share = f"{found['decode_share_of_bandwidth']:.0%} of {found['bandwidth_bytes_per_s'] / 1e9:.1f} GB/s"
    if found["device_bytes"]:
        peak += f" here and {human_bytes(found['device_bytes'])} on the device"
    print_facts(
        {
            "Machine": f"{found['cpu']}; {describe_runtime(found['runtime'])}",
            "Prefill": f"{found['prefill_tokens_per_s']:,.1f} tokens/s, over {prompt_tokens}",
            "Decode": f"{found['decode_tokens_per_s']:,.1f} tokens/s, over {new_tokens}: {share}",
            "Speculation": _speculation(found["speculation"]),
            "First token": f"{found['seconds_to_first_token']:.2f} s, plus {found['load_seconds']:.2f} s to load",
            "Peak memory": f"{peak}, for a file of {human_bytes(found['file_bytes'])}",
        }
    )


def _speculation(found: dict[str, Any]) -> str:
    rates = (f"{task} {x['tokens_per_s']:,.1f} tokens/s ({x['speed_up']:.2f}x)" for task, x in found["tasks"].items())
    accepted = f"; {found['accepted']:,} of {found['drafted']:,} guesses were right"
    return ", ".join(rates) + accepted if found["tasks"] else "not timed"


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def _print_gemm(report: dict[str, Any]) -> None:
    from woqtool.bench.gemm import STREAMED_ROWS

    limits, runtime = report["limits"], report["runtime"]
    arithmetic = ", ".join(f"{name} {rate / 1e9:,.0f} Gop/s" for name, rate in limits["ops_per_s"].items() if rate)
    print_facts(
        {
            "Machine": f"{report['cpu']}, ISA {runtime['isa']}, {runtime['threads']} threads",
            "Limits": f"{arithmetic or 'none for plain C++'}; memory {limits['bytes_per_s'] / 1e9:.1f} GB/s",
        }
    )
    say()
    names = list(dict.fromkeys(name for result in report["results"] for name in result["speedup_over"]))
    headings = ("K x N", "Weights", "Compute", "M", "Gop/s", "Of limit", "GB/s", "Of limit")
    rows = (
        (
            f"{r['k']}x{r['n']}",
            f"int{r['bits']} {r['scheme']} g{r['group_size']}",
            r["compute"] if r["device"] == "cpu" else f"{r['compute']} on {r['device']}",
            r["m"],
            f"{r['ops_per_s'] / 1e9:,.0f}",
            _share(r["share_of_arithmetic"]),
            f"{r['bytes_per_s'] / 1e9:.1f}" if r["m"] <= STREAMED_ROWS else "",
            _share(r["share_of_bandwidth"]),
            *(f"{r['speedup_over'][name]:.2f}x" if name in r["speedup_over"] else "" for name in names),
        )
        for r in report["results"]
    )
    print_table((*headings, *(f"vs {name}" for name in names)), rows, text_columns=3)
