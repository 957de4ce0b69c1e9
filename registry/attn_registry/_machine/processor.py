"""This machine's CPU, told apart from others well enough that times measured on it mean something."""

import contextlib
import os
import platform
import subprocess
import sys


def processor_name() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as file:
            # The first processor's block. Reading them all is slow on a large machine.
            fields = dict(_field(line) for line in iter(lambda: file.readline().strip(), ""))
        if "CPU part" in fields:
            return f"{platform.machine()} CPU {fields.get('CPU implementer')}:{fields['CPU part']}"
        if "model name" in fields:
            # Clouds give several generations one name.
            return f"{fields['model name']}, model {fields.get('cpu family')}.{fields.get('model')}"
    return f"{platform.machine()} CPU"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _field(line: str) -> tuple[str, str]:
    name, _, value = line.partition(":")
    return name.strip(), " ".join(value.split())
