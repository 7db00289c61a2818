"""PEFT's `adapter_config.json`. An adapter that cannot be merged is refused here, by name."""

import math
import re
from pathlib import Path

import regex

from localmla.checkpoint.settings import Settings
from localmla.checkpoint.sources import ADAPTER_CONFIG

_NOT_MERGED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
# The other ways to start an adapter, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_PATTERN_TIMEOUT_S = 1.0


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        self._settings = settings = Settings.read(folder / ADAPTER_CONFIG)
        settings.choice("peft_type", ("lora",))
        for key in _NOT_MERGED:
            if settings.values.get(key):
                settings.refuse(key, "an adapter without it. Merge this one with PEFT first")
        if settings.values.get("init_lora_weights") not in _PLAIN_STARTS:
            settings.refuse("init_lora_weights", "a plain LoRA. Merge this one with PEFT first")
        self.dora = settings.flag("use_dora")
        # Before 0.19.1, PEFT took a stack of experts for `[experts, inputs, outputs]`.
        version = re.findall(r"\d{1,4}", str(settings.values.get("peft_version")))
        self.transposed_stacks = tuple(map(int, version)) < (0, 19, 1)

    def scale(self, module: str, rank: int) -> float:
        return self._alpha(module) / (
            math.sqrt(rank) if self._settings.flag("use_rslora") else rank
        )

    def _alpha(self, module: str) -> float:
        parameter = f"{module}.weight"
        if any(
            f".{parameter}".endswith(f".{t}") for t in self._settings.items("target_parameters")
        ):
            module = parameter
        alphas = self._settings.section("alpha_pattern")
        for pattern in alphas.values:
            try:
                if regex.match(rf"(.*\.)?({pattern})$", module, timeout=_PATTERN_TIMEOUT_S):
                    return alphas.number(pattern, zero=True)
            except (regex.error, TimeoutError, RecursionError):
                self._settings.refuse("alpha_pattern", "simple regular expressions as its keys")
        return self._settings.number("lora_alpha", 8, zero=True)
