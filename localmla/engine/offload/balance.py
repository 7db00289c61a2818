"""How experts in RAM are shared out between the CPU and the bus, by the times seen so far."""

import numpy as np

_TOKENS_PER_READ = 8  # so many tokens cost the CPU about as much as reading the expert once
_NEW_WEIGHT = 0.2


class Balance:
    """Seconds for one expert: on the CPU for a single token, and across PCIe."""

    def __init__(self, expert_bytes: int, fixed_share: float | None = None) -> None:
        self.cpu_s, self.pcie_s = expert_bytes / 40e9, expert_bytes / 20e9  # until they are seen
        self._fixed_share = fixed_share

    @property
    def pcie_share(self) -> float:
        """The share of a token's misses for the GPU to read, so that it ends with the CPU."""
        if self._fixed_share is not None:
            return self._fixed_share
        return self.cpu_s / (self.cpu_s + self.pcie_s)

    def note_cpu(self, seconds: float, work: float) -> None:
        if work:
            self.cpu_s = _blend(self.cpu_s, seconds / work)

    def note_pcie(self, seconds: float, experts: float) -> None:
        if experts:
            self.pcie_s = _blend(self.pcie_s, seconds / experts)

    def divide(self, tokens: np.ndarray, backlog_s: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """From each expert's count of tokens: the experts for the CPU, and those to stream.

        The bus is still busy for `backlog_s`.
        """
        wanted = np.flatnonzero(tokens)
        wanted = wanted[np.argsort(tokens[wanted], kind="stable")]
        cpu_s = np.concatenate([[0], np.cumsum(cpu_work(tokens[wanted])) * self.cpu_s])
        pcie_s = np.arange(len(wanted), -1, -1) * self.pcie_s + backlog_s
        count = int(np.argmin(np.maximum(cpu_s, pcie_s)))
        return wanted[:count], np.sort(wanted[count:])


def cpu_work(tokens: np.ndarray) -> np.ndarray:
    return np.asarray(1 + (tokens - 1) / _TOKENS_PER_READ)


def _blend(old: float, seen: float) -> float:
    """One stall, such as a page fault, must not starve a side of the work that would clear it."""
    return old + _NEW_WEIGHT * (min(seen, 3 * old) - old)
