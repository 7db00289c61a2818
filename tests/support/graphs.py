"""The GPU's runner with no GPU."""

from localmla.engine.runner.gpu_runner import GpuRunner
from localmla.engine.runner.runner import Runner


class GraphsOnCpu(GpuRunner):
    """Its graphs run again from the tensors that they were captured with."""

    _upload = Runner._upload

    def warm_up(self, *_):
        self.rehearse()
        self._capture()

    def _download(self, tokens, kept, routed):
        return Runner._download(self, tokens.clone(), [rows.clone() for rows in kept], routed)

    def _record(self, launch):
        results = launch()

        def replay():
            pairs = zip(
                *(r if isinstance(r, tuple) else [r] for r in (results, launch())), strict=True
            )
            for old, new in pairs:
                old.copy_(new)

        return replay, results


def without_cuda(monkeypatch):
    for name in ("graph_pool_handle", "synchronize"):
        monkeypatch.setattr(f"torch.cuda.{name}", lambda: None)
