"""`doctor`: what this computer has, and what is slow or wrong."""

import os
import re

import typer

from localmla.cli import common
from localmla.cli.settings import ENGINE_KEYS, Settings, config_file
from localmla.doctor.report import Report
from localmla.engine.options import Options
from localmla.errors import InputError
from localmla.files import expanded
from localmla.reporting import Reporter
from localmla.store.catalogue import catalogue_mistakes
from localmla.tui.terminal import Terminal, write, write_table

# Of any other setting or variable, the report says at most that it is set.
_SHOWN_VARIABLES = (
    "LOCALMLA_INSTRUCTION_SET",
    "LOCALMLA_PIN_LIMIT",
    "CUDA_VISIBLE_DEVICES",
    "HF_HUB_OFFLINE",
)
_NAMED_VARIABLES = ("HF_TOKEN", "HF_ENDPOINT")
_REINSTALL = "Install localmla again, and report this if it stays."


def doctor(
    device: common.Device = None, threads: common.Threads = None, as_json: common.Json = False
) -> None:
    """Check this computer, and print a block for a bug report."""
    from localmla.doctor import system

    report, terminal = Report(), Terminal()
    options = Options(device or "auto", threads)
    system.check_versions(report)
    with report.checking("the settings", "Mend config.toml or models.toml."):
        settings = _check_settings(report)
        options = settings.options(device=device, threads=threads)
    with report.checking("the cores and the RAM", _REINSTALL):
        system.check_cores(report, options)
        system.check_memory(report)
    with report.checking("the disk", "Set LOCALMLA_HOME to a folder that you can write to."):
        system.check_disk(report)
    with report.checking("torch and the C++ kernels", _REINSTALL):
        from localmla.doctor import devices

        with report.checking("the CPU", _REINSTALL):
            devices.check_cpu(report, options, terminal)
        with report.checking("the GPU", "Use --device cpu, and report this."):
            devices.check_gpu(report, options, terminal)
    _print(report, as_json)
    raise typer.Exit(0 if report.ok else 1)


class _Notes(Reporter):
    def __init__(self, report: Report) -> None:
        self._report = report

    def notice(self, text: str) -> None:
        self._report.note(text)


def _check_settings(report: Report) -> Settings:
    shown = [f"{name}={os.environ[name]}" for name in _SHOWN_VARIABLES if name in os.environ]
    shown += [f"{name} is set" for name in _NAMED_VARIABLES if os.environ.get(name)]
    report.add("Variables", ", ".join(shown) or "none")
    settings = Settings.read(_Notes(report))
    for mistake in (*catalogue_mistakes(), *settings.mistakes()):
        report.wrong(mistake)
    shown = [
        f"{key}={value}" if key in ENGINE_KEYS else f"{key} is set"
        for key, value in (settings.defaults | settings.variables).items()
        if not isinstance(value, InputError)
    ]
    if count := len(settings.overrides):
        shown.append(f"overrides for {count} model{'s' * (count > 1)}")
    report.add("Settings", ", ".join(shown) or f"none; they go in {config_file()}")
    return settings


def _print(report: Report, as_json: bool) -> None:
    findings = [finding._replace(text=_private(finding.text)) for finding in report.findings]
    if as_json:
        listed = [finding._asdict() for finding in findings]
        common.print_json({"ok": report.ok, **report.facts, "findings": listed})
        return
    write("```text\n")
    write_table(("", ""), [(title, _private(text)) for title, text in report.rows])
    lines = [f"{kind.capitalize()}: {text}" for kind, text in findings]
    write("\n" + "\n".join(lines or ["Nothing is slow or wrong."]) + "\n```\n")


def _private(text: str) -> str:
    """Without the user's own folder, which bears their name."""
    user_home = expanded("~")
    return re.sub(rf"{re.escape(str(user_home))}(?![\w-])", "~", text) if user_home.name else text
