"""What a machine's files say about it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from . import toolchain

_CHIP_ARCHS = {"210": 53, "186": 62, "194": 72, "234": 87, "264": 110}


@dataclass(frozen=True)
class JetPack:
    name: str
    target: str | None  # the exporter's target; None if this JetPack's TensorRT is too old


#: Each row holds from its Jetson Linux release up to the next row's.
_JETPACKS = (
    ((0, 0, 0), JetPack("4.6.0 or older", None)),
    ((32, 7, 0), JetPack("4.6", "jetpack4")),
    ((34, 0, 0), JetPack("5.0", None)),
    ((35, 2, 0), JetPack("5.1", "jetpack5")),
    ((36, 0, 0), JetPack("6.0", "jetpack5")),
    ((36, 4, 0), JetPack("6.1", "jetpack6")),
    ((36, 4, 3), JetPack("6.2", "jetpack6")),
    ((38, 0, 0), JetPack("7", "jetpack7")),
)


@dataclass(frozen=True)
class Board:
    """A container may show only some of these."""

    model: str | None
    arch: int | None
    release: str | None  # of Jetson Linux, such as "35.4.1"

    @property
    def is_jetson(self) -> bool:
        return bool(self.arch or self.release)

    @property
    def jetpack(self) -> JetPack | None:
        if not self.release:
            return None
        release = toolchain.numbers(f"{self.release}.0.0", 3)
        return [jetpack for first, jetpack in _JETPACKS if first <= release][-1]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_board() -> Board:
    tree = toolchain.ROOT / "proc/device-tree"
    chip = re.search(r"nvidia,tegra(\d+)", _text(tree / "compatible"))
    release = re.search(
        r"R(\d+) \(release\), REVISION: ([\d.]+)", _text(toolchain.ROOT / "etc/nv_tegra_release")
    )
    return Board(
        model=_text(tree / "model").strip("\0\n ") or None,
        arch=_CHIP_ARCHS.get(chip[1]) if chip else None,
        release=f"{release[1]}.{release[2]}" if release else None,
    )


def read_memory() -> dict[str, int]:
    """The rows of /proc/meminfo, in bytes."""
    rows = re.findall(r"^(\w+):\s+(\d+) kB", _text(toolchain.ROOT / "proc/meminfo"), re.MULTILINE)
    return {name: int(size) * 1024 for name, size in rows}
