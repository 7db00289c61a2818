"""llama.cpp's logits, through a small program that is linked with its library."""

import subprocess

import numpy as np

from tests.support.gguf_cases import FIXTURES


class LlamaCpp:
    def __init__(self, source, programs, scratch):
        self._programs, self._scratch = programs, scratch
        headers = (f"-I{source / folder}" for folder in ("include", "ggml/include"))
        library = f"-L{programs}", f"-Wl,-rpath,{programs}", "-lllama", "-lggml-base", "-lm"
        _run("cc", FIXTURES / "logits.c", *headers, *library, "-o", scratch / "logits")

    def logits(self, file, tokens):
        octets = _run(self._scratch / "logits", file, *tokens)
        return np.frombuffer(octets, np.float32).reshape(len(tokens), -1).copy()

    def exact_logits(self, file, tokens):
        """Of a copy in F32. With quantized weights, rounded activations could hide a mistake."""
        exact = self._scratch / "exact.gguf"
        _run(self._programs / "llama-quantize", "--allow-requantize", file, exact, "F32", 1)
        return self.logits(_with_the_rest_expanded(exact, self._scratch / "whole.gguf"), tokens)


def _with_the_rest_expanded(file, out):
    """llama-quantize leaves some matrices as they are, such as an indexer's."""
    import gguf  # not sooner: the converter needs llama.cpp's own version of it

    reader, kinds = gguf.GGUFReader(file), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        kind, values = tensor.tensor_type, tensor.data
        writer.add_tensor(
            tensor.name, values if kind == kinds.I32 else gguf.dequantize(values, kind)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True)
    assert not done.returncode, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout
