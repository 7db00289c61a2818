"""Launches a scheduled step, and brings its output back to the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from localmla.engine.offload.interface import Offload
from localmla.engine.offload.report import ExpertReport
from localmla.engine.planning.footprint import LOGIT_ROWS
from localmla.engine.planning.plan import Plan
from localmla.engine.runner.executor import EagerExecutor, Executor, Sampled
from localmla.engine.runner.model import Activations
from localmla.engine.sampling.logprobs import top_logprobs
from localmla.engine.scheduler.step import ScheduledTokens, Step


class StepOutput(NamedTuple):
    tokens: list[int]  # for the entries that sample, in order
    scores: dict[int, Tensor]  # by an entry's number: logits or packed logprobs, if it wants them
    picks: np.ndarray | None  # int32 [rows, MoE visits, top_k], if anyone wants them


PendingOutput = Callable[[], StepOutput]  # waits until the step has run


class Runner:
    """Joins an input batch, a sampler and an executor. `assembly.py` chooses them."""

    def __init__(
        self,
        plan: Plan,
        eager: EagerExecutor,
        executor: Executor,
        offload: Offload | None = None,
        is_draft_invariant: bool = False,
    ) -> None:
        """`is_draft_invariant` says that a token's logits do not depend on drafts beside it."""
        self.plan, self.offload, self.is_draft_invariant = plan, offload, is_draft_invariant
        self.model, self.sampler, self.mtp = eager.model, eager.sampler, eager.mtp
        self._inputs, self._io, self._executor = eager.inputs, eager.io, executor

    @property
    def runs_ahead(self) -> bool:
        """Whether a step may be launched before the output of the one before it has been read."""
        return self.sampler.runs_ahead

    def launch(self, step: Step) -> PendingOutput:
        return self.forward(step)()

    def forward(self, step: Step) -> Callable[[], PendingOutput]:
        """Launches the layers, and returns the function that launches the sampler."""
        if self.offload:
            self.offload.before_step(step.page_extent)
        for entry in step.scheduled:
            self._inputs.list_pages(entry.table)
            if entry.copy:
                self.model.storage.copy_page(entry.copy)
        activations, sample = self._executor.forward(step)

        def finish() -> PendingOutput:
            self.sampler.prepare(step)
            return self._download(step.entries, activations, sample())

        return finish

    def draft(self, entries: list[ScheduledTokens], page_extent: int) -> list[int]:
        """The MTP layer's likeliest token after each entry's one token. This waits for them."""
        self.reclaim_pages(page_extent)
        for entry in entries:
            self._inputs.list_pages(entry.table)
        return self._executor.draft(entries).tolist()[: len(entries)]

    def reclaim_pages(self, extent: int) -> None:
        """Keeps the pages before `extent` free of experts: the next step may write to them."""
        if self.offload:
            self.offload.yield_pages(extent)

    def expert_report(self) -> ExpertReport | None:
        """None for a model with no experts."""
        if self.offload:
            return self.offload.report()
        routers = [layer.router for layer in self.model.decoder.layers if layer.router]
        if not routers:
            return None
        uses = np.stack([router.usage.cpu().numpy() for router in routers])
        in_vram = np.zeros(uses.shape, bool)
        in_vram[:, : self.plan.resident_experts] = self.plan.uses_gpu
        return ExpertReport(uses, in_vram, hits=int(uses[in_vram].sum()))

    def recover(self) -> None:
        """After an interrupted step. The cache starts empty, but the experts stay in VRAM."""
        if self.offload:
            self.offload.recover()

    def close(self) -> None:
        """Stops whatever still uses the weights."""
        self._io.fence(sleeps=False).synchronize()
        if self.offload:
            self.offload.close()

    def _download(
        self, entries: list[ScheduledTokens], activations: Activations, sampled: Sampled
    ) -> PendingOutput:
        io, offload = self._io, self.offload
        tokens = io.download_tokens(sampled.tokens)
        count = sum(entry.params is not None for entry in entries)
        scores = {n: io.download(s) for n, s in self._scores(entries, activations, sampled).items()}
        picks = None
        if activations.picks and (offload or any(e.sequence.request.keep_routing for e in entries)):
            stacked = torch.stack(activations.picks, 1)
            picks = io.download(stacked[: sum(len(entry.tokens) for entry in entries)]).numpy()
        in_vram = offload.in_vram if offload else None
        fence = io.fence(sleeps=bool(offload and offload.has_misses))  # experts need every core

        def wait() -> StepOutput:
            fence.synchronize()
            if offload and picks is not None and in_vram is not None:
                offload.after_step(picks, in_vram)
            # A clone is no longer pinned, and a sequence may keep its logits for long.
            kept = {n: rows.clone() if rows.is_pinned() else rows for n, rows in scores.items()}
            return StepOutput(tokens[:count].tolist(), kept, picks)

        return wait

    def _scores(
        self, entries: list[ScheduledTokens], activations: Activations, sampled: Sampled
    ) -> dict[int, Tensor]:
        scores, sampled_row = {}, 0
        for number, entry in enumerate(entries):
            request, row = entry.sequence.request, slice(sampled_row, sampled_row + 1)
            sampled_row += entry.params is not None
            if not (request.keep_logits or entry.wants_logprobs):
                continue
            hidden = activations.hidden[activations.batch.spans[number].rows]
            if request.keep_logits:
                is_sampled = entry.params and len(hidden) == 1
                scores[number] = sampled.logits[row] if is_sampled else self._all_logits(hidden)
            elif entry.params:
                alternatives = request.logprobs or 0
                scores[number] = top_logprobs(
                    sampled.logits[row], sampled.tokens[row], alternatives
                )
            else:
                scores[number] = self._prompt_logprobs(entry, hidden)
        return scores

    def _all_logits(self, hidden: Tensor) -> Tensor:
        """Every row's logits, in RAM, since a whole chunk's would not fit the device's plan."""
        vocabulary = self.model.decoder.architecture.vocabulary
        logits = torch.empty(len(hidden), vocabulary, dtype=torch.float32)
        for rows, target in zip(hidden.split(LOGIT_ROWS), logits.split(LOGIT_ROWS), strict=True):
            target.copy_(self.model.logits(rows))
        return logits

    def _prompt_logprobs(self, entry: ScheduledTokens, hidden: Tensor) -> Tensor:
        following = self._io.upload(
            np.array(entry.sequence.tokens[entry.start + 1 : entry.end + 1])
        )
        pieces = zip(hidden.split(LOGIT_ROWS), following.split(LOGIT_ROWS), strict=True)
        alternatives = entry.sequence.request.logprobs or 0
        return torch.cat(
            [top_logprobs(self.model.logits(rows), tokens, alternatives) for rows, tokens in pieces]
        )
