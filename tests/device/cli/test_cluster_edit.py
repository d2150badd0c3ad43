"""`python -m benchmarks.clusters` on a made-up library and cache."""

import pytest

from benchmarks import clusters


def kernel(cluster, tile="64x64x64"):
    return f"sm90_xmma_fprop_tilesize{tile}_cgasize{cluster}_warpgroupsize1x1x1_g1".encode()


def cache_of(*names):
    return b"".join(b"a layer's key" + clusters.tactic(name) for name in names)


def test_a_tactic_is_the_number_that_tensorrt_logs_beside_its_name():
    name = (
        b"sm75_xmma_fprop_implicit_gemm_f16f16_f16f16_f16_nhwckrsc_nhwc_tilesize64x256x64"
        b"_stage1_warpsize1x4x2_g1_tensor16x8x8_t1r3s3"
    )
    assert int.from_bytes(clusters.tactic(name), "little") == 0xA84824F86C61D2D8


@pytest.mark.parametrize("length", [0, 100, 127, 128, 5000])
def test_a_tactic_is_the_crc_64_of_a_name_of_any_length(length):
    name, crc = bytes(i * i % 251 for i in range(length + 1)), 2**64 - 1
    for byte in name:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0xC96C5795D7870F42 if crc & 1 else 0)
    assert int.from_bytes(clusters.tactic(name), "little") == crc ^ 2**64 - 1


@pytest.mark.parametrize(("flags", "kept"), [([], "4x2x1"), (["--blocks", "7"], "1x1x1")])
def test_only_clusters_that_are_too_wide_and_have_a_twin_are_replaced(tmp_path, flags, kept):
    wide, narrow, twin, alone = *map(kernel, ["4x4x1", "4x2x1", "1x1x1"]), kernel("4x4x1", "8x8x8")
    cache, library, output = (tmp_path / name for name in ("cache", "library", "output"))
    library.write_bytes(b"\0".join([wide, narrow, twin, alone]))
    cache.write_bytes(before := cache_of(wide, narrow, wide, alone))
    clusters.main([str(cache), str(library), str(output), *flags])
    assert output.read_bytes() == cache_of(twin, kernel(kept), twin, alone)
    assert cache.read_bytes() == before


@pytest.mark.parametrize(("library", "cause"), [("cache", "names no kernel"), ("no", "No such")])
def test_a_wrong_library_is_named_and_nothing_is_written(tmp_path, capsys, library, cause):
    (tmp_path / "cache").write_bytes(cache_of(kernel("4x4x1")))
    with pytest.raises(SystemExit):
        clusters.main([str(tmp_path / name) for name in ("cache", library, "output")])
    assert cause in capsys.readouterr().err and not (tmp_path / "output").exists()
