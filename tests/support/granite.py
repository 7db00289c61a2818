"""The real Granite model, and a layer of it that is small enough to take to an offline machine.

usage: python -m tests.support.granite INSTALLED_GRANITE OUT
"""

import json
import sys
from pathlib import Path

from safetensors.torch import save_file

from localmla.checkpoint.reader import Checkpoint
from localmla.engine.engine import Engine
from localmla.engine.options import Options
from localmla.engine.startup import start_engine
from localmla.quant.compressed import tensors_of
from localmla.reporting import Reporter
from tests.support.chatting import tokens_of

REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 12
QUESTION = "The ferry leaves at 9:40 and takes 35 minutes. When do we arrive? Answer in French."


def write_layer(installed, out):
    """A model of one layer, whose token `i` embeds to the layer's real input at position `i`."""
    checkpoint = Checkpoint(installed)
    prompt = tokens_of(installed, QUESTION)
    engine: Engine = start_engine(checkpoint, Options("cpu", context=256), Reporter())
    kernels, inputs = engine.runner.model.kernels, []
    project = kernels.project
    kernels.project = lambda x, *weights: inputs.append(x.clone()) or project(x, *weights)
    engine.logits(prompt)
    inventory = checkpoint.inventory
    tensors = {"model.embed_tokens.weight": inputs[LAYER].bfloat16()}
    for entry in (inventory.final_norm, *inventory.layer(LAYER)):
        renamed = entry._replace(name=entry.name.replace(f"layers.{LAYER}.", "layers.0."))
        tensors.update(tensors_of(renamed, checkpoint.matrix(entry)))
    changes = {"num_hidden_layers": 1, "vocab_size": len(prompt), "embedding_multiplier": 1.0}
    out.mkdir(parents=True)
    save_file(tensors, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps({**checkpoint.config.values, **changes}))


if __name__ == "__main__":
    write_layer(*map(Path, sys.argv[1:]))
