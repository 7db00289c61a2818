"""Whether the NVIDIA card can be used, and if not, exactly what to do about it."""

import importlib.util
import os
import shutil
import sys
import sysconfig
import warnings
from dataclasses import dataclass
from pathlib import Path

OLDEST_CAPABILITY = (8, 0)
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


@dataclass(frozen=True)
class GpuFacts:
    card: bool
    hidden: bool  # by CUDA_VISIBLE_DEVICES
    torch_version: str
    torch_cuda: str | None
    capability: tuple[int, int] | None  # None if torch cannot reach the card
    triton: bool
    compiler: bool
    headers: bool

    @classmethod
    def gather(cls) -> "GpuFacts":
        import torch

        with warnings.catch_warnings(action="ignore"):  # we say it better below
            reachable = torch.version.cuda is not None and torch.cuda.is_available()
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        return cls(
            card=reachable or _card_is_fitted(),
            hidden=os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"),
            torch_version=torch.__version__.partition("+")[0],
            torch_cuda=torch.version.cuda,
            capability=torch.cuda.get_device_capability() if reachable else None,
            triton=importlib.util.find_spec("triton") is not None,
            compiler=any(map(shutil.which, compilers)),
            headers=Path(sysconfig.get_path("include"), "Python.h").exists(),
        )

    @property
    def problem(self) -> str | None:
        pip = f"{sys.executable} -m pip install"
        if not self.card:
            return "this computer has no NVIDIA card."
        if self.hidden:
            return "CUDA_VISIBLE_DEVICES hides it. Unset that variable."
        if self.torch_cuda is None:
            return (
                f"this torch is built for the CPU only. Run `{pip} --force-reinstall "
                f"'torch==={self.torch_version}'` for the CUDA build."
            )
        if self.capability is None:
            oldest = _OLDEST_DRIVERS.get(self.torch_cuda.partition(".")[0], "the newest")
            return (
                f"its driver is missing or too old for CUDA {self.torch_cuda}. Install NVIDIA's "
                f"driver ({oldest} or later) and restart; `nvidia-smi` must list the card."
            )
        if self.capability < OLDEST_CAPABILITY:
            return (
                f"its compute capability is {self.capability[0]}.{self.capability[1]}, and the "
                "kernels need 8.0: an RTX 30 series card or later."
            )
        if not self.triton:
            return f"Triton is not installed. Run `{pip} triton`; it needs Linux or WSL."
        if not self.compiler:
            return "Triton needs a C compiler. Install one: `sudo apt install build-essential`."
        if not self.headers:
            package = f"python{sysconfig.get_python_version()}-dev"
            return f"Triton needs Python's headers. Install them: `sudo apt install {package}`."
        return None


def _card_is_fitted() -> bool:
    return bool(shutil.which("nvidia-smi")) or any(
        (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
