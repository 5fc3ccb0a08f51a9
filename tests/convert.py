"""Runs llama.cpp's converter, whose source is the first argument, on each of the other folders.

It is a program of its own, since the converter brings its own version of the gguf package. That knows only published
tokenizers, so it writes none here.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    for folder in map(Path, sys.argv[2:]):
        converter = conversion.get_model_class(
            get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
        )
        converter.no_mtp = True
        model = converter(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".theirs"))
        model.set_vocab = getattr(model, "impl", model).set_vocab = lambda: None
        model.write()
