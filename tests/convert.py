"""Runs llama.cpp's converter, whose source is the first argument, on each of the other folders.

It is a program of its own, since the converter brings its own version of the gguf package. The converter knows only
published tokenizers, so it writes one only for a folder that has the file `pre`. That file names the pre-tokenizer, in
case the converter doesn't recognize it.
"""

import sys
from pathlib import Path


def name_unknown_splitter(model, name):
    recognize = model.get_vocab_base_pre

    def named(tokenizer):
        try:
            return recognize(tokenizer)
        except NotImplementedError:
            return name

    model.get_vocab_base_pre = named


if __name__ == "__main__":
    sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    for folder in map(Path, sys.argv[2:]):
        converter = conversion.get_model_class(
            get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
        )
        converter.mtp_only = "mtp_num_hidden_layers" in (folder / "config.json").read_text()
        converter.no_mtp = not converter.mtp_only
        model = converter(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".theirs"))
        if (folder / "pre").exists():
            name_unknown_splitter(getattr(model, "impl", model), (folder / "pre").read_text())
        else:
            model.set_vocab = getattr(model, "impl", model).set_vocab = lambda: None
        model.write()
