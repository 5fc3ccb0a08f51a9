"""The compiled core. Arrays must be C-contiguous and of exactly the declared dtype.

Weights and scales go in as bytes, with their type named beside them, since NumPy has no bfloat16.
"""

import enum
from collections.abc import Sequence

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
    def supported(self) -> bool: ...
    @property
    def usable(self) -> bool: ...

def all_isas() -> list[Isa]: ...

class ThreadTeam:
    def __init__(self, threads: int, borrow_openmp: bool = False) -> None: ...

def openmp_available() -> bool: ...
def place_helpers(homes: list[list[int]]) -> None: ...
def arithmetic_limit(isa: str, compute: str, team: ThreadTeam) -> float: ...
def bandwidth_limit(bytes: int, team: ThreadTeam) -> float: ...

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
    team: ThreadTeam,
) -> RoundStatus: ...
def has_product(isa: str) -> bool: ...

class Operand:
    """One operand of a float matrix product, converted to 16 bits. `values` may have any strides."""

    def __init__(self, values: NDArray[np.float32], isa: str, team: ThreadTeam) -> None: ...
    def __len__(self) -> int: ...
    def multiply(
        self, other: Operand, out: NDArray[np.float32], accumulate: bool, lower: bool, team: ThreadTeam
    ) -> None: ...

def search(
    weights: NDArray[np.float32],
    hessian: NDArray[np.float32],
    order: NDArray[np.int32],
    feedback: NDArray[np.float32],
    pivots: NDArray[np.float32],
    bits: int,
    group_size: int,
    grid: str,
    scale_dtype: str,
    trials: int,
    sweeps: int,
    codes: NDArray[np.uint8],
    scales: NDArray[np.float32],
    zeros: NDArray[np.uint8],
    isa: str,
    team: ThreadTeam,
) -> None: ...

class Codebook:
    def __init__(self, entries: NDArray[np.uint8], unit: float, has_parity: bool) -> None: ...

def search_blocks(
    weights: NDArray[np.float32],
    feedback: tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]] | None,
    allowed: Sequence[int],
    multiple_range: tuple[int, int],
    has_floor: bool,
    codebook: Codebook | None,
    breadth: int,
    levels: NDArray[np.int8],
    multiples: NDArray[np.int8],
    floor_multiples: NDArray[np.int8],
    steps: NDArray[np.float32],
    floor_steps: NDArray[np.float32],
    isa: str,
    team: ThreadTeam,
) -> None: ...

class _Matrix:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def form(self) -> list[int]: ...
    @property
    def panels(self) -> NDArray[np.uint8]: ...

class DenseMatrix(_Matrix):
    def __init__(self, values: NDArray[np.uint8], dtype: str, team: ThreadTeam) -> None: ...

class PackedMatrix(_Matrix):
    def __init__(
        self,
        packed: NDArray[np.int32],
        scales: NDArray[np.uint8],
        zeros: NDArray[np.uint8] | None,
        k: int,
        bits: int,
        group_size: int,
        scale_dtype: str,
        team: ThreadTeam,
    ) -> None: ...
    def multiply(
        self,
        x: NDArray[np.float32],
        bias: NDArray[np.float32] | None,
        out: NDArray[np.float32],
        isa: str,
        compute: str,
        team: ThreadTeam,
    ) -> None: ...
    def read_rows(self, rows: NDArray[np.int64], out: NDArray[np.float32], team: ThreadTeam) -> None: ...

CODEBOOK_SIZES: dict[str, int]  # for each quantized GGUF type, the number of values in its codebook, or 0
LAYOUT_VERSION: int

def pack_blocks(type: str, rows: NDArray[np.uint8], codebook: NDArray[np.uint8], team: ThreadTeam) -> PackedMatrix: ...
def map_panels(form: Sequence[int], panels: NDArray[np.uint8]) -> PackedMatrix | DenseMatrix: ...

MAX_HEAD_SIZE: int

class Linear:
    def __init__(
        self,
        parts: Sequence[tuple[PackedMatrix | None, DenseMatrix | None, NDArray[np.float32] | None]],
        isa: str,
        compute: str,
    ) -> None: ...
    @property
    def inputs(self) -> int: ...
    @property
    def outputs(self) -> int: ...

class Norm:
    def __init__(
        self, weight: NDArray[np.float32], bias: NDArray[np.float32], epsilon: float, centred: bool
    ) -> None: ...

class Activation(enum.Enum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3
    CLAMPED_SILU = 5

class Model:
    """A model for the decoder. It and its parts are plain structs, whose fields kernels/decoder/model.h explains."""

class KvCache:
    is_long: bool
    def guess_from(self, position: int) -> None: ...
    def can_truncate(self, length: int) -> bool: ...
    @property
    def length(self) -> int: ...
    @property
    def capacity(self) -> int: ...
    def truncate(self, length: int) -> None: ...

class Decoder:
    def __init__(self, model: Model, isa: str, team: ThreadTeam, cache_dtype: str) -> None: ...
    @property
    def head_shape(self) -> tuple[int, int]: ...
    @property
    def guess_bytes(self) -> int: ...
    def cache_bytes(self, capacity: int) -> int: ...
    def new_cache(self, capacity: int, start: KvCache | None = None) -> KvCache: ...
    def forward(
        self, requests: Sequence[tuple[KvCache, Sequence[int], int]], hidden: NDArray[np.float32], traced: bool = False
    ) -> list[NDArray[np.float32]]: ...
    def logits(self, hidden: NDArray[np.float32], out: NDArray[np.float32]) -> None: ...
