"""A tiny model with a layer for multi-token prediction, in torch and transformers alone."""

import itertools
import random
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from tests.support.tiny import tiny, write_json, write_model


class Predicting(nn.Module):
    """The MTP layer and its last norm are the whole of a second model, which is fed vectors."""

    def __init__(self, shape, **changes):
        super().__init__()
        self.is_qwen = shape.startswith("qwen")
        key = "mtp_num_hidden_layers" if self.is_qwen else "num_nextn_predict_layers"
        self.config = tiny(shape, **{key: 1}, **changes)
        single = {**self.config, "num_hidden_layers": 1, "first_k_dense_replace": 0}
        if shape == "glm-4.7-flash":
            single["mlp_layer_types"] = ["sparse"]
        if shape.startswith("nemotron"):
            single |= {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"}
        if self.is_qwen:
            single["layer_types"] = ["full_attention"]
        if shape == "glm-5.3-flash":
            single |= {"layer_types": ["indexed_attention"], "mlp_layer_types": ["sparse"]}
        self.is_v4 = shape == "v4-flash"
        self.streams = 4 if self.is_v4 else self.config.get("hc_count", 1)
        if self.is_v4:
            single |= {"compress_ratios": [0], "num_hash_layers": 0}
        elif self.streams > 1:
            single["ple_layer_ids"] = []
        with tempfile.TemporaryDirectory() as scratch:
            self.main = write_model(Path(scratch, "main"), self.config)
            self.extra = write_model(Path(scratch, "extra"), single)
        if shape == "glm-5.3-flash":
            _with_a_plain_residual(self.extra.get_decoder().layers[0])
        hidden, text = self.config["hidden_size"], self.main.config.get_text_config()
        eps = self.config.get("layer_norm_epsilon") or text.rms_norm_eps
        normed = hidden if self.is_v4 else self.streams * hidden
        self.enorm, self.hnorm = nn.RMSNorm(hidden, eps), nn.RMSNorm(normed, eps)
        self.eh_proj = nn.Linear(2 * hidden, hidden, bias=False)
        for norm in (self.enorm, self.hnorm, self._last_norm):
            nn.init.normal_(norm.weight, 1, 0.3)

    @property
    def _last_norm(self):
        if self.streams > 1 and not self.is_v4:
            return self.extra.model.hyper_connection_mixer.hc_norm
        return getattr(self.extra.model, "norm_f", None) or self.extra.get_decoder().norm

    def states(self, tokens):
        """After the final norm, or else the streams."""
        return self._carried(self.main.model, input_ids=tokens)

    def next_states(self, states, following):
        embedded = self.main.get_input_embeddings()(following)
        normed = self.hnorm(states)
        each = normed.unbind(2) if self.is_v4 else normed.chunk(self.streams, -1)
        mixed = [self.eh_proj(torch.cat([self.enorm(embedded), state], -1)) for state in each]
        if self.streams == 1:
            return self._carried(self.extra.model, inputs_embeds=mixed[0])
        streams, layer = torch.cat(mixed, -1).view(states.shape), self.extra.model.layers[0]
        with layer.register_forward_pre_hook(lambda _, given: (streams, *given[1:])):
            return self._carried(self.extra.model, inputs_embeds=embedded)

    def _carried(self, model, **inputs):
        if self.streams == 1:
            return model(**inputs).last_hidden_state
        taken = []
        with self._last_mix(model).register_forward_pre_hook(lambda _, x: taken.extend(x)):
            model(**inputs)
        return taken[0]

    def _last_mix(self, model):
        return model.hc_head if self.is_v4 else model.hyper_connection_mixer

    @torch.no_grad()
    def draft_logits(self, tokens, count):
        """For each of so many tokens after these, when each is the likeliest."""
        tokens, found = torch.tensor([tokens]), []
        states = self.states(tokens[:, :-1])
        for _ in range(count):
            last = self.next_states(states, tokens[:, 1:])[:, -1:]
            merged = self._last_mix(self.extra.model)(last) if self.streams > 1 else last
            found.append(self.main.lm_head(self._last_norm(merged) if self.is_v4 else merged))
            states, tokens = (
                torch.cat([states, last], 1),
                torch.cat([tokens, found[-1].argmax(2)], 1),
            )
        return torch.cat(found, 1)[0]

    def learn(self, until):
        """Both the next token and the one after it, until `until(steps)`."""
        optimizer, texts = torch.optim.AdamW(self.parameters(), 5e-3), random.Random(0)
        for _ in itertools.takewhile(lambda steps: not until(steps), itertools.count()):
            tokens = torch.tensor([sentences(texts, 34) for _ in range(8)])
            states = self.states(tokens[:, :-2])
            both = torch.cat([states, self.next_states(states, tokens[:, 1:-1])])
            targets = torch.cat([tokens[:, 1:-1], tokens[:, 2:]])
            optimizer.zero_grad()
            functional.cross_entropy(self.main.lm_head(both).mT, targets).backward()
            optimizer.step()

    def write(self, folder):
        with tempfile.TemporaryDirectory() as scratch:
            self.extra.save_pretrained(scratch)
            extra = load_file(Path(scratch, "model.safetensors"))
        self.main.save_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        if self.config["model_type"] == "nemotron_h":
            tensors |= self._as_nemotron(extra)
        elif self.is_v4:
            tensors |= self._as_v4(extra)
        else:
            tensors |= self._as_qwen(extra) if self.is_qwen else self._as_deepseek(extra)
        save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
        write_json(folder / "config.json", self.config)
        (folder / "generation_config.json").unlink()
        return folder

    def _as_deepseek(self, extra):
        prefix = f"model.layers.{self.config['num_hidden_layers']}."
        tensors = {prefix + name: tensor for name, tensor in _first_layer(extra)}
        tensors[prefix + "shared_head.norm.weight"] = self._last_norm.weight.detach()
        for name in ("enorm", "hnorm", "eh_proj"):
            tensors[f"{prefix}{name}.weight"] = getattr(self, name).weight.detach()
        return tensors

    def _as_v4(self, extra):
        parts = {name.partition("layers.0.")[2]: tensor for name, tensor in extra.items()}
        parts |= {f"hc_head_{n[3:]}": t for n, t in self.extra.model.hc_head.state_dict().items()}
        weights = {"norm": self._last_norm.weight, "enorm": self.enorm.weight}
        weights |= zip(("e_proj", "h_proj"), self.eh_proj.weight.chunk(2, 1), strict=True)
        weights |= {"hnorm": self.hnorm.weight, "head": self.main.lm_head.weight}
        parts |= {
            f"{name}.weight": weight.detach().contiguous() for name, weight in weights.items()
        }
        return {f"mtp.0.{name}": tensor for name, tensor in parts.items() if name}

    def _as_nemotron(self, extra):
        """Its attention and its experts are numbered as two layers."""
        parts = ((name.partition(".layers.")[2], tensor) for name, tensor in extra.items())
        tensors = {f"mtp.layers.{name}": tensor for name, tensor in parts if name}
        tensors["mtp.layers.1.final_layernorm.weight"] = self._last_norm.weight.detach()
        for name in ("enorm", "hnorm", "eh_proj"):
            tensors[f"mtp.layers.0.{name}.weight"] = getattr(self, name).weight.detach()
        return tensors

    def _as_qwen(self, extra):
        """Its norms are stored without their 1."""
        tensors = {f"mtp.layers.0.{name}": tensor for name, tensor in _first_layer(extra)} | {
            "mtp.pre_fc_norm_embedding.weight": self.enorm.weight.detach() - 1,
            "mtp.pre_fc_norm_hidden.weight": self.hnorm.weight.detach() - 1,
        }
        weight = self.eh_proj.weight.detach()
        if self.streams == 1:
            return tensors | {
                "mtp.norm.weight": extra["model.norm.weight"],
                "mtp.fc.weight": weight,
            }
        for name, half in zip(("embedding", "hidden"), weight.chunk(2, 1), strict=True):
            tensors[f"mtp.fc_{name}.weight"] = half.contiguous()
        last_mix = self.extra.model.hyper_connection_mixer.state_dict()
        return tensors | {f"mtp.hyper_connection_mixer.{name}": t for name, t in last_mix.items()}


def _with_a_plain_residual(layer):
    """Its streams all stay equal."""

    class Plain(nn.Module):
        def forward(self, streams):
            return torch.ones(streams.shape[:3]), torch.eye(streams.shape[2]), streams[:, :, 0]

    layer.attn_hc = layer.ffn_hc = Plain()


def _first_layer(tensors):
    parts = ((name.partition(".layers.0.")[2], tensor) for name, tensor in tensors.items())
    return [(name, tensor) for name, tensor in parts if name]


def sentences(chance, count):
    """Twelve words of eight tokens, in any order: seven tokens in eight follow from the last."""
    starts = (8 * chance.randrange(12) for _ in itertools.count())
    return list(itertools.islice((t for s in starts for t in range(s, s + 8)), count))
