"""Runs llama.cpp's own converter on a folder that has no tokenizer.

Usage: python llama_cpp_files.py SOURCE FOLDER FILE [SETTING ...]. With any settings, the file has only those.
It has a process of its own, since the converter brings its own version of the gguf package.
"""

import json
import sys
from pathlib import Path

source, folder, file = map(Path, sys.argv[1:4])
sys.path[:0] = str(source), str(source / "gguf-py")

import gguf  # noqa: E402
from conversion import get_model_class  # noqa: E402

config = json.loads((folder / "config.json").read_text())

(folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * config["vocab_size"]}, "added_tokens": []}))


base = get_model_class(config["architectures"][0])
base = getattr(base, "Ministral3Model", base)  # to which it hands the work


class Converter(base):
    model_arch = base.model_arch
    no_mtp = True

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(config["vocab_size"])

    def prepare_metadata(self, vocab_only):
        super().prepare_metadata(vocab_only)
        if kept := {f"{self.gguf_writer.arch}.{name}" for name in sys.argv[4:]}:
            settings = self.gguf_writer.kv_data[0]
            own = {name for name in settings if name.startswith(f"{self.gguf_writer.arch}.")}
            assert kept <= own, kept - own
            for name in own - kept:
                del settings[name]


Converter(folder, gguf.LlamaFileType.ALL_F32, file).write()
