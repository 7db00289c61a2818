"""What `/api/tags`, `/api/ps` and `/api/show` say of a model. These functions read its files."""

import json
import time
from collections.abc import Container

from localmla.chat.presets import Presets
from localmla.server.apis.fields import Json
from localmla.server.apis.ollama.reply import timestamp
from localmla.server.facts import Facts, Skills, facts_of, skills_of
from localmla.server.names import LATEST, Model
from localmla.server.pool import Loaded

_NEVER_S = 2**63 / 1e9  # 292 years, which is how Ollama says so
# Continue fills gaps only with a model whose template holds that word, as Ollama's own would.
_TAKES_SUFFIX = "{# With a .Suffix, the model's tokens for fill-in-the-middle are used. #}"
_OPTION_NAMES = {"repetition_penalty": "repeat_penalty"}


def tagged(name: str, taken: Container[str] = ()) -> str:
    """Ollama's clients expect a tag in every name."""
    return name if ":" in name or name + LATEST in taken else name + LATEST


def listing(name: str, model: Model) -> Json:
    facts = facts_of(model.source)
    sized = {"modified_at": timestamp(model.created), "size": facts.file_bytes}
    return {
        "name": name,
        "model": name,
        **sized,
        "digest": facts.digest,
        "details": _details(facts),
    }


def process(loaded: Loaded) -> Json:
    ready, entry = loaded.worker.ready, listing(tagged(loaded.model.name), loaded.model)
    del entry["modified_at"]
    # Clients take `size_vram / size` for the share on the GPU, where that is all that is needed.
    in_ram = 0 if ready.is_all_in_vram else loaded.worker.resident_bytes
    return entry | {
        "size": in_ram + ready.vram_bytes,
        "size_vram": ready.vram_bytes,
        "expires_at": timestamp(time.time() + min(max(loaded.seconds_left, 0), _NEVER_S)),
        "context_length": ready.context,
    }


def description(model: Model, context: int | None) -> Json:
    """`context` is that of the loaded model."""
    facts, skills = facts_of(model.source), Skills() if model.kind else skills_of(model.source)
    presets = model.source.held.presets if model.source.held else Presets()
    capabilities = {
        "completion": not model.kind,
        "tools": skills.template,
        "thinking": skills.reasons,
        "insert": skills.fills_gaps,
        "embedding": model.kind == "embedder",
    }
    return {
        "license": facts.licence,
        "modelfile": "",
        "parameters": _parameters(presets, context),
        "template": _TAKES_SUFFIX * skills.fills_gaps + skills.template,
        "system": presets.system,
        "details": _details(facts),
        "model_info": {
            "general.architecture": facts.family,
            "general.basename": model.name,
            "general.parameter_count": facts.parameters,
            f"{facts.family}.context_length": context or facts.max_context,
            f"{facts.family}.embedding_length": facts.hidden,
        },
        "capabilities": [name for name, has in capabilities.items() if has],
        "modified_at": timestamp(model.created),
    }


def _details(facts: Facts) -> Json:
    count = facts.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M" if count else ""
    return {
        "parent_model": "",
        "format": facts.format,
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": size,
        "quantization_level": facts.scheme,
    }


def _parameters(presets: Presets, context: int | None) -> str:
    settings = [("num_ctx", context), ("num_predict", presets.max_tokens)]
    named = [(_OPTION_NAMES.get(name, name), value) for name, value in presets.sampling.items()]
    given = [*settings, *named, *(("stop", text) for text in presets.stop)]
    return "\n".join(f"{name} {json.dumps(value)}" for name, value in given if value is not None)
