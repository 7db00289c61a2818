"""Decides what each step computes. It touches no tensor."""

from collections import deque

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.radix import Node, Pages
from localmla.engine.events import Load
from localmla.engine.planning.plan import Plan
from localmla.engine.request import Request
from localmla.engine.scheduler.sequence import Job, Seat, Work
from localmla.sizes import ceil_div

_CHUNKS_BESIDE_REPLIES = 4  # a prompt's chunk is cut so much finer while others wait for each step
_OLDEST_SHARE = 4  # the oldest prompt gets at least one in so many of the prompts' tokens
# Beyond this, idle pages go as new ones are taken: they cost RAM, or slots for experts.
MOST_IDLE_PAGES = 32768 // PAGE_TOKENS


class Scheduler:
    """First come, first served. When pages run out the latest job gives way, and resumes later."""

    def __init__(self, plan: Plan) -> None:
        self.chunk, self.page_count = plan.chunk, plan.pages
        self._offloads = plan.ring_slots > 0
        self.free_slots = list(reversed(range(plan.max_sequences)))
        self.pages = Pages(
            plan.pages, min(MOST_IDLE_PAGES, plan.pages // (4 if plan.lends_cache else 1))
        )
        self._may_admit = False  # whether anything has changed since the last try
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Seat] = {}  # oldest first
        self.held: set[Job] = set()  # they get a seat but no work, while their pages come from disk
        self.preemptions = 0

    def add(self, job: Job) -> None:
        self.waiting.append(job)
        self._may_admit = True

    def remove(self, job: Job) -> None:
        """What it has computed stays in the prefix cache."""
        self._may_admit = True
        if job in self.waiting:
            self.waiting.remove(job)
        if not (seat := self.running.pop(job, None)):
            return
        self._drop_template(seat)
        self._publish(job, seat, leaving=True)
        for page in seat.pages[len(seat.nodes) :]:
            self.pages.give_back(page)
        for node in reversed(seat.nodes):
            self.pages.release(node)
        self.free_slots.append(seat.slot)

    def load(self) -> Load:
        free, idle = self.pages.free, self.pages.idle
        used = self.page_count - free - idle
        return Load(len(self.running), len(self.waiting), free, idle, used, self.preemptions)

    def next_step(self) -> list[Work]:
        """Shortest work first. Replies are served before prompts, which share what is left."""
        self.admit_waiting()
        counts: dict[Job, int] = {}
        room = self.chunk
        for job, seat in list(self.running.items()):
            replying = seat.known - 1 <= seat.fed < job.length and job not in self.held
            if replying and room and self._make_room(job, seat):
                counts[job], room = 1, room - 1
        if counts:
            room = min(room, ceil_div(self.chunk, _CHUNKS_BESIDE_REPLIES))
        counts |= self._share_out(room, [job for job in self.running if job not in counts])
        extent = self.pages.extent
        step = [self._work(job, count, extent) for job, count in counts.items()]
        return sorted(step, key=lambda work: len(work.tokens))

    def finish(self, work: Work) -> None:
        """Its step has run, and the job has the token sampled before it."""
        job, seat = work.job, work.seat
        job.steps_under_way -= 1
        if self.running.get(job) is seat:
            seat.computed = work.end
            self._drop_template(seat)
            self._publish(job, seat, leaving=False)
        if work.start < seat.known or job not in self.running or work.end % PAGE_TOKENS == 1:
            self._may_admit = True

    def room_ahead(self, job: Job, wanted: int) -> int:
        """For guesses after the token that it feeds. Nobody gives way to them."""
        seat = self.running[job]
        end = min(seat.fed + wanted, job.length)
        if end > len(seat.pages) * PAGE_TOKENS and (self.pages.free or self.pages.idle):
            seat.pages.append(self.pages.take())
            self._may_admit = True
        return min(end, len(seat.pages) * PAGE_TOKENS) - seat.fed

    def confirm(self, guess: Work) -> None:
        """It was right, and so counts as work that is yet to `finish`."""
        guess.seat.fed += 1
        guess.job.steps_under_way += 1

    def skip_to(self, job: Job, count: int) -> None:
        """So many of a held job's tokens are in its pages by now."""
        seat = self.running[job]
        seat.fed = seat.computed = job.cached_tokens = count
        self._drop_template(seat)
        self._publish(job, seat, leaving=False)
        self._may_admit = True

    def still_seated(self, lost: list[Work]) -> list[Work]:
        """The others' pages may hold someone else's rows by now, so their work is written off."""
        extent = self.pages.extent  # more may have come from disk meanwhile
        lost = [work._replace(extent=extent) for work in lost if not work.guess]
        for work in lost:
            if self.running.get(work.job) is not work.seat:
                self.finish(work)
        return [work for work in lost if self.running.get(work.job) is work.seat]

    def _share_out(self, room: int, jobs: list[Job]) -> dict[Job, int]:
        """Among their prompts, shortest first."""
        left = {}
        for job in jobs:
            seat = self.running[job]
            count = seat.known - seat.fed - self._feeds_last_alone(job.request)
            if count > 0 and job not in self.held:
                left[job] = count
        counts = dict.fromkeys(left, 0)
        for oldest in list(left)[:1]:
            counts[oldest] = min(left[oldest], ceil_div(room, _OLDEST_SHARE))
        for job in sorted(left, key=left.__getitem__):
            counts[job] = min(left[job], counts[job] + room - sum(counts.values()))
        return {job: count for job, count in counts.items() if count}

    def _feeds_last_alone(self, request: Request) -> bool:
        """As it is fed when the others come from the cache, so that a reply repeats exactly.

        With experts in RAM that would cost much, and replies vary with their places anyway.
        """
        return request.scores_prompt or (request.reuses_prefix and not self._offloads)

    def _work(self, job: Job, count: int, extent: int) -> Work:
        seat, copy = self.running[job], None
        if seat.template and seat.fed == seat.computed:
            copy = seat.template.page, seat.pages[len(seat.nodes)]
        start, seat.fed = seat.fed, seat.fed + count
        job.steps_under_way += 1
        params = job.knobs_after(seat.fed) if seat.fed >= seat.known else None
        return Work(job, seat, start, job.tokens_from(start, count), params, copy, extent)

    def admit_waiting(self) -> None:
        """A job that waits for pages holds up the others. One that waits for a prefix does not."""
        candidates, self._may_admit = list(self.waiting) if self._may_admit else [], False
        for job in candidates:
            if not self.free_slots or job.steps_under_way:
                return
            last = len(job.tokens) - 1
            reusable = last if job.request.reuses_prefix else min(job.reported, last)
            path, count = self.pages.match(job.tokens[:reusable])
            if self._is_being_read(job, min(count + PAGE_TOKENS, reusable + 1)):
                continue
            if not self._seat(job, path, count):
                return
            self.waiting.remove(job)

    def _seat(self, job: Job, path: list[Node], count: int) -> bool:
        """With the pages for all the tokens that it knows, of which the path holds `count`."""
        known = len(job.tokens)
        nodes, needed = path[: count // PAGE_TOKENS], ceil_div(known, PAGE_TOKENS)
        spare = self.pages.free + self.pages.idle - sum(not node.users for node in nodes)
        spare -= needed - len(nodes)
        growing = sum(len(s.pages) * PAGE_TOKENS < own.length for own, s in self.running.items())
        if spare < growing:
            return False
        template = path[-1] if len(path) > len(nodes) and spare else None
        count = count if template else len(nodes) * PAGE_TOKENS
        for node in [*nodes, template] if template else nodes:
            self.pages.hold(node)
        pages = [node.page for node in nodes]
        pages += [self.pages.take() for _ in range(needed - len(nodes))]
        self.running[job] = Seat(self.free_slots.pop(), known, count, count, pages, nodes, template)
        if job.cached_tokens is None:
            job.cached_tokens = count
        return True

    def _is_being_read(self, job: Job, count: int) -> bool:
        """Whether waiting will bring its first `count` tokens into the cache."""
        count -= count % PAGE_TOKENS
        return any(
            seat.computed < count < seat.known and other.tokens[:count] == job.tokens[:count]
            for other, seat in self.running.items()
        )

    def _make_room(self, job: Job, seat: Seat) -> bool:
        """For one more token. False if the job itself has had to give way."""
        while job in self.running and seat.fed == len(seat.pages) * PAGE_TOKENS:
            if self.pages.free or self.pages.idle:
                seat.pages.append(self.pages.take())
            elif any(own.template for own in self.running.values()):
                return False  # that page is about to be idle
            else:
                self.remove(latest := next(reversed(self.running)))
                self.waiting.appendleft(latest)
                self.preemptions += 1
        return job in self.running

    def _drop_template(self, seat: Seat) -> None:
        if seat.template:
            self.pages.release(seat.template)
            seat.template = None

    def _publish(self, job: Job, seat: Seat, leaving: bool) -> None:
        """Puts full pages into the tree, and on leaving the last one too."""
        while (start := len(seat.nodes) * PAGE_TOKENS) < seat.computed:
            end = min(start + PAGE_TOKENS, seat.computed)
            if end % PAGE_TOKENS and not leaving:
                return
            parent = seat.nodes[-1] if seat.nodes else self.pages.root
            tokens, own = tuple(job.tokens[start:end]), seat.pages[len(seat.nodes)]
            if twin := self.pages.find(parent, tokens):
                if not leaving:  # it still reads its own
                    return
                self.pages.give_back(own)
            seat.nodes.append(twin or self.pages.add(parent, tokens, own))
            self.pages.hold(seat.nodes[-1])
