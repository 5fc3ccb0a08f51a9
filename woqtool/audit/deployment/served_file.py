"""A model file as the yardstick for a server: its tokenizer, and its decoded weights in torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from woqtool.audit.rounding import matrix_types
from woqtool.engines.remote.transcript import Spellings
from woqtool.engines.torch.decoded_gguf import DecodedEngine, DecodedModel
from woqtool.engines.torch.engine import TorchEngine
from woqtool.quant.gguf.table import TYPES
from woqtool.quant.gguf.types import FloatType, GgufType
from woqtool.runtime.options import RuntimeOptions
from woqtool.sources.assets import Assets
from woqtool.storage.checkpoint.reader import Checkpoint
from woqtool.storage.gguf.reader import GgufFile
from woqtool.storage.gguf.vocabulary import ADDED, BYTE_TOKENS, Vocabulary
from woqtool.tokenization.interface import Tokenizer

# Any runtime may round activations to 8 bits, so that much is allowed even where llama.cpp's CPU kernels keep 16.
EIGHT_BITS = TYPES["Q8_0"]


@dataclass(frozen=True)
class ServedFile:
    label: str
    tokenizer: Tokenizer
    spellings: Spellings
    max_context: int | None
    # Takes the number of threads. Returns the engine, and by module the type whose rounding of inputs is allowed.
    load: Callable[[int], tuple[TorchEngine, Mapping[str, GgufType]]]
    weight_bytes: range | None = None  # the sizes that llama-server may state for this file's tensors
    tensor_types: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_gguf(cls, file: GgufFile) -> "ServedFile":
        """Raises Unsupported if woq can't decode the file."""
        vocabulary, model = Vocabulary(file), DecodedModel(file)
        added = frozenset(token for token, kind in enumerate(vocabulary.applied_types) if kind in ADDED)
        printed = enumerate(vocabulary.printed())
        single_bytes = frozenset(token for token, piece in enumerate(vocabulary.tokens) if piece in BYTE_TOKENS)
        spelled = [vocabulary.tokens[token].encode() if token in added else own for token, own in printed]
        spellings = Spellings(spelled, added, single_bytes)

        def load(threads: int) -> tuple[TorchEngine, Mapping[str, GgufType]]:
            engine = DecodedEngine.of_file(file, threads, streamed=any(place.experts for place in model.places))
            kinds = matrix_types(engine)
            return engine, {name: EIGHT_BITS if isinstance(x, FloatType) else x for name, x in kinds.items()}

        sizes = {name: tensor.nbytes for name, tensor in file.tensors.items()}
        weight_bytes = range(sum(sizes[name] for name in file.used_tensors()), sum(sizes.values()) + 1)
        types = {name: tensor.kind for name, tensor in file.tensors.items()}
        return cls(file.label, vocabulary.rebuilt(), spellings, model.assets.max_context, load, weight_bytes, types)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "ServedFile":
        assets = Assets(checkpoint.files(), checkpoint.label)

        def load(threads: int) -> tuple[TorchEngine, Mapping[str, GgufType]]:
            engine = TorchEngine.of_checkpoint(checkpoint, RuntimeOptions(compute="fp32", threads=threads).resolve())
            head = engine.model.get_output_embeddings()
            heads = [name for name, module in engine.model.named_modules() if module is head]
            return engine, dict.fromkeys([*checkpoint.layers, *heads], EIGHT_BITS)

        spellings = Spellings.of(assets.tokenizer, assets.text_config.vocab_size)
        return cls(checkpoint.label, assets.tokenizer, spellings, assets.max_context, load)
