"""One loaded model in a child process, and its asyncio client."""

from localmla.worker.client import Worker, WorkerLostError
from localmla.worker.wire import Defaults, Figures, Ready

__all__ = ["Defaults", "Figures", "Ready", "Worker", "WorkerLostError"]
