from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """A module whose weight can be quantized, as [n, k]."""

    name: str
    n: int
    k: int
    role: str  # "linear", "head" or "embedding"
    transposed: bool  # the weight is stored [k, n], as in a Conv1D and in some stacks of experts
    tied: tuple[str, ...]  # other modules that share the weight
    expert: int | None = None  # an expert's index in a 3-D parameter P; the site's name is then `P.index`

    @property
    def weight(self) -> str:
        """The name of the tensor that holds the site's weight."""
        return f"{self.name}.weight" if self.expert is None else self.name.rpartition(".")[0]

    @property
    def read_whole(self) -> bool:
        """Whether reading some of the weight's rows costs as much as reading all."""
        return self.transposed or self.expert is not None
