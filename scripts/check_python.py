"""Ends with the cause and the fix if localmla cannot be installed on the Python that runs this.

It must itself run on Pythons that are too old for localmla.
"""

import importlib.util
import platform
import sys
import sysconfig
from pathlib import Path

OLDEST, NEWEST = (3, 11), (3, 15)  # for which scripts/pins.txt has a torch


def problem() -> str:
    name = f"{platform.python_implementation()} {platform.python_version()}"
    another = "Install one, and name it: PYTHON=python3.13 scripts/setup"
    if not OLDEST <= sys.version_info[:2] <= NEWEST or sys.implementation.name != "cpython":
        return f"localmla needs Python 3.{OLDEST[1]} to 3.{NEWEST[1]}, not {name}. {another}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return f"localmla needs an ordinary Python, not a free-threaded one. {another}"
    package = f"python{sysconfig.get_python_version()}"
    if importlib.util.find_spec("ensurepip") is None:
        return f"{name} cannot make a virtual environment: sudo apt install {package}-venv"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"localmla needs Python's headers: sudo apt install {package}-dev"
    return ""


if __name__ == "__main__":
    sys.exit(problem() or 0)
