"""What the benchmarks share: timed processes, sweeps and Markdown tables."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
IGL = str(Path(sys.executable).with_name("igl"))


class Run(NamedTuple):
    seconds: float
    gigabytes: float  # peak resident memory
    output: str


def timed(*command: object, **environment: str) -> Run:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = status
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{output.read()}{errors.read()[-3000:]}")
        return Run(seconds, usage.ru_maxrss * 1024 / 1e9, output.read())


def sweep(out: Path, *overrides: str, **environment: str) -> Run:
    return timed(IGL, "sweep", f'out="{out}"', *overrides, **environment)


def text_file(path: Path) -> tuple[str, str]:
    return "data=file", f'data.path="{path}"'


def header(*columns: str) -> None:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {packages}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
