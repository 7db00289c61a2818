"""Whether a model fits into some memory, by the planner that its worker will use."""

import contextlib
import itertools
from dataclasses import replace

from localmla.engine.options import Options
from localmla.engine.planning.budget import Budget
from localmla.engine.planning.footprint import Footprint
from localmla.engine.planning.plan import Plan
from localmla.engine.planning.planner import PlanRequest, make_plan
from localmla.errors import ResourceError
from localmla.sizes import MIB

CPU_SEQUENCES, GPU_SEQUENCES = 8, 16
_ROOMY_CONTEXT = 32768  # enough for a coding agent, so no model is evicted for a longer one
_SHORT_CONTEXT = 8192
_MOST_EXPERTS_LOST = 0.05  # of all, which may move to a slower memory for another model's sake
_RETRIEVER_PROCESS_BYTES = 700 * MIB  # the libraries, and a batch


def serving_options(options: Options, has_gpu: bool) -> Options:
    sequences = GPU_SEQUENCES if has_gpu else CPU_SEQUENCES
    return replace(options, max_sequences=sequences, shares_context=True)


def retriever_ram_bytes(file_bytes: int) -> int:
    """Its weights may be stored in 16 bits, and run in 32."""
    return _RETRIEVER_PROCESS_BYTES + 2 * file_bytes


class NewRetriever:
    def __init__(self, file_bytes: int, options: Options) -> None:
        self._ram_bytes, self._options = retriever_ram_bytes(file_bytes), options

    def at_its_best(self, budget: Budget) -> Options | None:
        return self._options if self._ram_bytes <= budget.ram_bytes else None

    def squeezed(self, budget: Budget, is_borrowed: bool) -> Options | None:
        return self.at_its_best(budget)


class NewChatModel:
    def __init__(self, footprint: Footprint, options: Options, alone: Budget) -> None:
        """`alone` is what it would get with no other model loaded."""
        self._footprint, self._options, self._most = footprint, options, alone
        self._alone = self._planned(alone, options.context)

    def at_its_best(self, budget: Budget) -> Options | None:
        if not (self._alone and (found := self._planned(budget, self._options.context))):
            return None
        (alone, _), (plan, options), footprint = self._alone, found, self._footprint
        lost = alone.experts_in_vram(footprint) - plan.experts_in_vram(footprint)
        lost += plan.experts_on_disk(footprint) - alone.experts_on_disk(footprint)
        is_as_good = (
            plan.uses_gpu >= alone.uses_gpu
            and plan.ram_matrix_bytes(footprint) <= alone.ram_matrix_bytes(footprint)
            and plan.reads_disk(footprint) <= alone.reads_disk(footprint)
            and plan.context >= min(alone.context, _ROOMY_CONTEXT)
            and lost <= _MOST_EXPERTS_LOST
        )
        return options if is_as_good else None

    def squeezed(self, budget: Budget, is_borrowed: bool) -> Options | None:
        """All on the GPU or all in RAM, since a small model gains little from a mix."""
        longest = self._footprint.architecture.max_context
        usual = (_SHORT_CONTEXT,) if is_borrowed else (_ROOMY_CONTEXT, _SHORT_CONTEXT)
        contexts = [self._options.context or min(each, longest) for each in usual]
        for vram_bytes, context in itertools.product((budget.vram_bytes, None), contexts):
            if found := self._planned(replace(budget, vram_bytes=vram_bytes), context):
                plan, options = found
                is_whole = plan.resident_experts == self._footprint.experts
                if is_whole and not plan.has_ram_matrices:
                    return options
        return None

    def _planned(self, budget: Budget, context: int | None) -> tuple[Plan, Options] | None:
        """With the options that make a worker arrive at that plan."""
        ram = min(budget.ram_bytes, self._most.ram_bytes)
        vram = min(budget.vram_bytes or 0, self._most.vram_bytes or 0)
        if ram <= 0:
            return None
        options = serving_options(replace(self._options, ram=ram, context=context), vram > 0)
        with contextlib.suppress(ResourceError):
            budget = Budget(vram if vram > 0 else None, ram, budget.pin_bytes)
            plan = make_plan(self._footprint, budget, PlanRequest.of(options, self._footprint))
            if plan.uses_gpu:
                return plan, replace(options, context=plan.context, vram=vram)
            return plan, replace(options, context=plan.context, vram=None, device="cpu")
        return None
