"""One loaded model in a child process, and its asyncio client."""

from localmla.worker.client import Worker, WorkerLostError
from localmla.worker.wire import Figures

__all__ = ["Figures", "Worker", "WorkerLostError"]
