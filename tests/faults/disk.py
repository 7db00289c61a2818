"""A real disk that can be full or read-only, even for root: a tmpfs that only its users see."""

import ctypes
import os
import shlex
import shutil
import subprocess
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def is_possible():
    trial = [*_UNSHARE, "mount", "-t", "tmpfs", "tmpfs", str(Path(__file__).parent)]
    return shutil.which("unshare") and not subprocess.run(trial, capture_output=True).returncode


class Disk:
    """It lasts as long as a shell that holds its namespace."""

    def __init__(self, path):
        path.mkdir()
        self._path = path
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.holder = subprocess.Popen([*_UNSHARE, "sh"], text=True, **pipes)
        self.from_outside = Path(f"/proc/{self.holder.pid}/root{path}")
        self.entrance = f"nsenter -t {self.holder.pid} -U -m --preserve-credentials".split()
        self._mount("-t tmpfs -o size=4g tmpfs")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.holder.communicate()

    def leave_free(self, nbytes):
        self._mount(f"-o remount,size={shutil.disk_usage(self.from_outside).used + nbytes}")

    def make_read_only(self):
        self._mount("-o remount,ro")

    def mend(self):
        self._mount("-o remount,rw,size=4g")

    def _mount(self, options):
        command = f"mount --options-source disable {options} {shlex.quote(str(self._path))}"
        print(command, "; echo $?", file=self.holder.stdin, flush=True)
        assert self.holder.stdout.readline() == "0\n"


def join(holder):
    """For a process with one thread."""
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "mnt"):
        with Path(f"/proc/{holder}/ns/{kind}").open("rb") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
