"""What `ptxas -v` says about each kernel."""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    symbol: str
    name: str  # for people
    arch: int
    registers: int
    spilled_bytes: int
    shared_bytes: int  # static; a launch may add more
    stack_bytes: int  # each thread's local memory: spills, and arrays or arguments copied there

    def local_memory(self) -> str:
        return f"{self.name}: {self.stack_bytes} bytes of stack, {self.spilled_bytes} spilled"


def parse(log: str) -> list[Kernel]:
    parts = re.split(r"Compiling entry function '(\w+)' for 'sm_(\d+)'", log)
    symbols, archs, reports = parts[1::3], parts[2::3], parts[3::3]
    names = subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True).splitlines()
    return [
        Kernel(
            symbol,
            _short(name),
            int(arch),
            registers=_figures(r"Used (\d+) registers", report)[0],
            spilled_bytes=max(_figures(r"(\d+) bytes spill (?:stores|loads)", report)),
            shared_bytes=sum(_figures(r"(\d+) bytes smem", report)),
            stack_bytes=max(_figures(r"(\d+) bytes stack frame", report)),
        )
        for symbol, name, arch, report in zip(symbols, names, archs, reports)
    ]


def _short(name: str) -> str:
    return re.sub(r"^void |trt_deform::|\(anonymous namespace\)::", "", name).partition("(")[0]


def _figures(pattern: str, report: str) -> list[int]:
    return [int(figure) for figure in re.findall(pattern, report)]
