from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """A module whose weight can be quantized, as [n, k]."""

    name: str
    n: int
    k: int
    role: str  # "linear", "head" or "embedding"
    transposed: bool  # Conv1D keeps [k, n], as do some stacks of experts
    tied: tuple[str, ...]  # other modules that share the weight
    expert: int | None = None  # its place in a 3-D parameter P, if it is the module `P.expert`

    @property
    def weight(self) -> str:
        """The tensor that holds it."""
        return f"{self.name}.weight" if self.expert is None else self.name.rpartition(".")[0]

    @property
    def read_whole(self) -> bool:
        """Whether reading some of its rows costs as much as reading all."""
        return self.transposed or self.expert is not None
