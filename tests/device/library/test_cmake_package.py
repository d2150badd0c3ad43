"""`trt-deform plugins --install` on a made-up board. tests/boards builds programs against it."""

from pathlib import Path

from trt_deform.cli import main

from .test_native import orin  # noqa: F401


def test_it_holds_the_library_unless_that_would_register_nothing(orin, capsys):  # noqa: F811
    orin.write("plugins/ops/trt_deform.h", "the header")
    orin.write("plugins/cmake/trt_deformConfig.cmake", "the package")
    prefix = orin.root / "new/folder"
    for _ in range(2):
        assert main(["plugins", "--install", str(prefix)]) == 0
        cached = Path(capsys.readouterr().out.strip())
        assert (prefix / "lib/libtrt_deform.so").read_bytes() == cached.read_bytes()
    assert (prefix / "include/trt_deform.h").read_text() == "the header"
    assert (prefix / "lib/cmake/trt_deform/trt_deformConfig.cmake").read_text() == "the package"
    orin.remove("usr/include")
    assert main(["plugins", "--install", str(orin.root / "other")]) == 1
    assert "register no plugin" in capsys.readouterr().err and not (orin.root / "other").exists()
