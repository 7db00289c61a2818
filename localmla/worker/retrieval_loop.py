"""The main thread of a child that holds an embedder or a reranker. Its requests take turns."""

from collections.abc import Iterator
from queue import SimpleQueue

from localmla.platform.heap import trim_heap
from localmla.retrieval.request import Retrieved
from localmla.retrieval.retriever import Retriever
from localmla.worker import wire
from localmla.worker.link import Link


def serve_retrieval(
    retriever: Retriever, link: Link, inbox: SimpleQueue[tuple[int, object]]
) -> None:
    jobs: dict[int, Iterator[Retrieved | None]] = {}
    while True:
        while not (jobs and inbox.empty()):
            if inbox.empty():
                trim_heap()
            number, message = inbox.get()
            if isinstance(message, wire.Stop):
                return
            if isinstance(message, wire.Retrieve):
                jobs[number] = retriever.steps(message.request)
            else:
                assert isinstance(message, wire.Cancel)
                jobs.pop(number, None)
        job = jobs.pop(number := next(iter(jobs)))
        answer: wire.Answer | None
        try:
            answer = next(job)
        except Exception as error:
            answer = wire.as_answer(error)
        if answer is None:
            jobs[number] = job  # at the back
        else:
            link.send([(number, answer)])
