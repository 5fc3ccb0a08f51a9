"""The compiled core. Arrays must be C-contiguous and of exactly the declared dtype.

Weights and scales go in as bytes, with their type named beside them, since NumPy has no bfloat16.
"""

import enum

import numpy as np
from numpy.typing import NDArray

MAX_THREADS: int

class Isa:
    @property
    def name(self) -> str: ...
    @property
    def base(self) -> str: ...
    @property
    def features(self) -> str: ...
    @property
    def run_on_hardware(self) -> bool: ...
    @property
    def usable(self) -> bool: ...

def all_isas() -> list[Isa]: ...

class Executor:
    def __init__(self, threads: int, borrow_openmp: bool = False) -> None: ...

def openmp_available() -> bool: ...
def place_helpers(homes: list[list[int]]) -> None: ...
def arithmetic_limit(isa: str, compute: str, executor: Executor) -> float: ...
def bandwidth_limit(bytes: int, executor: Executor) -> float: ...

class RoundStatus(enum.Enum):
    OK = 0
    SCALE_TOO_LARGE = 1
    WEIGHT_NOT_FINITE = 2

def round_to_nearest(
    weights: NDArray[np.uint8],
    weight_dtype: str,
    bits: int,
    group_size: int,
    grid: str,
    scale_dtype: str,
    packed: NDArray[np.int32],
    scales: NDArray[np.uint8],
    zeros: NDArray[np.uint8] | None,
    isa: str,
    executor: Executor,
) -> RoundStatus: ...

class PackedMatrix:
    def __init__(
        self,
        packed: NDArray[np.int32],
        scales: NDArray[np.uint8],
        zeros: NDArray[np.uint8] | None,
        k: int,
        bits: int,
        group_size: int,
        scale_dtype: str,
        executor: Executor,
    ) -> None: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def nbytes(self) -> int: ...
    def multiply(
        self,
        x: NDArray[np.float32],
        bias: NDArray[np.float32] | None,
        out: NDArray[np.float32],
        isa: str,
        compute: str,
        executor: Executor,
    ) -> None: ...
    def read_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32], executor: Executor) -> None: ...
