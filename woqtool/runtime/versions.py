"""The versions of the installed packages behind an engine, which are recorded with a result."""

from importlib import metadata

from woqtool.base.errors import Lacking

LOADERS = {
    "compressed-tensors": ("compressed-tensors",),
    "gptq": ("gptqmodel", "optimum"),
    "awq": ("gptqmodel",),
    "auto-round": ("auto-round",),
}


def versions(*packages: str) -> str:
    return ", ".join(f"{package} {metadata.version(package)}" for package in packages)


def require_installed(packages: tuple[str, ...], purpose: str, otherwise: str) -> str:
    """Returns the packages' versions, or raises Lacking if one is not installed."""
    try:
        return versions(*packages)
    except metadata.PackageNotFoundError as error:
        raise Lacking(f"{purpose} needs {error.name}. Run `pip install {error.name}`, or {otherwise}.") from None


def require_llama_cpp() -> str:
    return require_installed(("llama-cpp-python",), "Running a GGUF", "use --engine torch for its decoded weights")


def require_loaders(method: str) -> str:
    """Requires the packages that transformers needs to load a folder of this `quant_method`."""
    packages = ("transformers", "torch", *LOADERS[method.lower()])
    return require_installed(packages, f"Running {method} on transformers", "use --engine native for woq's kernels")
