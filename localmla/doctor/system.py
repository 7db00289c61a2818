"""The checks that need no torch: versions, cores, memory and disk."""

import importlib.metadata
import platform
import shutil
import tempfile

import psutil

from localmla.doctor.report import Report
from localmla.engine.options import Options
from localmla.files import home, nearest_existing
from localmla.platform import cpu
from localmla.platform.memory import available_ram
from localmla.sizes import GIB, show_file_size, show_memory

_LITTLE_RAM_BYTES = 2 * GIB  # about what the smallest model needs
_LITTLE_DISK_BYTES = 5 * 10**9  # the same for its pull


def check_versions(report: Report) -> None:
    versions = {name: _version(name) for name in ("localmla", "torch", "triton")}
    versions["python"] = platform.python_version()
    shown = ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())
    report.add("Versions", shown, versions=versions)
    report.add("System", platform.platform(), system=platform.platform())


def check_cores(report: Report, options: Options) -> None:
    usable, name = cpu.usable_cores(), cpu.processor_name()
    fitted = psutil.cpu_count(logical=False) or usable
    report.add("Processor", name, processor=name)
    report.add("Cores", f"{usable} usable, of {fitted}", usable_cores=usable)
    if usable < fitted:
        report.slow(
            f"This process may use only {usable} of {fitted} cores. Raise its container's limit, "
            "or start it without taskset."
        )
    if (options.threads or 0) > usable:
        report.slow(
            f"{options.threads} threads take turns on {usable} of the cores, and wait for each "
            f"other. Set threads to {usable}, or leave it out."
        )


def check_memory(report: Report) -> None:
    total, available = psutil.virtual_memory().total, available_ram()
    shown = f"{show_memory(available)} available, of {show_memory(total)}"
    report.add("RAM", shown, ram_bytes=total, available_ram_bytes=available)
    if available < _LITTLE_RAM_BYTES:
        report.slow(
            f"With {show_memory(available)} of RAM available, experts will be read from disk. "
            "Close other programs."
        )


def check_disk(report: Report) -> None:
    folder = home().absolute()
    existing = nearest_existing(folder)
    free = shutil.disk_usage(existing).free
    report.add("Disk", f"{show_file_size(free)} free for {folder}", free_disk_bytes=free)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        report.wrong(
            f"Nothing can be stored in {folder}: {error.strerror}. Mend its permissions, or set "
            "LOCALMLA_HOME to another folder."
        )
    if free < _LITTLE_DISK_BYTES:
        report.note(
            f"{show_file_size(free)} of free disk is too little for most pulls. Free some, or set "
            "LOCALMLA_HOME to a folder on another disk."
        )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
