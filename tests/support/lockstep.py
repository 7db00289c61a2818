"""Runs a whole model on a back end, checking every operation against its twin on the same input."""

import copy
import dataclasses
from collections import defaultdict

import torch

from localmla.engine.engine import Engine
from localmla.engine.footprint import Footprint
from localmla.engine.kernels.reference import ReferenceKernels
from localmla.engine.loading import Loader
from localmla.engine.memory import Arena
from localmla.engine.plan import Plan
from localmla.engine.runner import Runner
from tests.support.compare import error


class Lockstep:
    name = "lockstep"

    def __init__(self, backend):
        self.backend, self.kernels = backend, backend.kernels
        self.errors = defaultdict(float)  # the worst of each operation
        self.embed, self.sample = self.kernels.embed, self.kernels.sample

    def _note(self, name, actual, expected):
        self.errors[name] = max(self.errors[name], error(actual, expected))
        return actual

    def _add(self, name, residual, *arguments):
        before, expected = residual.clone(), residual.clone()
        getattr(self.backend.twin(len(residual)), name)(expected, *arguments)
        getattr(self.kernels, name)(residual, *arguments)
        self._note(name, residual - before, expected - before)

    def _attend(self, name, *inputs, cache, batch):
        expected = getattr(ReferenceKernels(), name)(*inputs, copy.deepcopy(cache), batch)
        return self._note(name, getattr(self.kernels, name)(*inputs, cache, batch), expected)

    def project(self, x, *weights):
        expected = self.backend.twin(len(x)).project(x, *weights)
        return self._note("project", self.kernels.project(x, *weights), expected)

    def add_projection(self, *arguments):
        self._add("add_projection", *arguments)

    def add_feed_forward(self, *arguments):
        self._add("add_feed_forward", *arguments)

    def latent_attention(self, queries, latents, heads, cache, batch):
        return self._attend("latent_attention", queries, latents, heads, cache=cache, batch=batch)

    def grouped_attention(self, qkv, heads, cache, batch):
        return self._attend("grouped_attention", qkv, heads, cache=cache, batch=batch)

    def route(self, x, norm, router, batch):
        spare = dataclasses.replace(router, usage=router.usage.clone())
        routings = (
            self.kernels.route(x, norm, router, batch),
            ReferenceKernels().route(x, norm, spare, batch),
        )
        zeros = x.new_zeros(len(x), router.mixture.experts)
        self._note("route", *(zeros.scatter(1, r.experts.long(), r.weights) for r in routings))
        return routings[0]


def operation_errors(source, backend, tokens, prompt_tokens):
    nbytes = Footprint.of(source.architecture, source.format).weight_bytes
    arenas = Arena(nbytes, backend.device), Arena(0, torch.device("cpu"))
    decoder = Loader(source, *arenas, 1024).load(2, lambda: None)
    lockstep = Lockstep(backend)
    plan = Plan(len(tokens) + 1, 1, 4096, "bfloat16", 1024)
    Engine(Runner(decoder, lockstep, plan)).logits(tokens, prompt_tokens)
    return dict(lockstep.errors)
