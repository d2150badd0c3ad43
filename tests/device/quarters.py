"""Frames of four flat quarters in each pixel format, and what a `PluginDetector` finds in them."""

from types import SimpleNamespace

import numpy as np

#: The factors of V in red, of U and V in green and of U in blue, as the standards print them.
_PUBLISHED = {
    "601": (1.402, 0.344136, 0.714136, 1.772),
    "709": (1.5748, 0.187324, 0.468124, 1.8556),
}


def colours(seed=0):
    """[2, 2, 3], all distinct, and within every gamut."""
    return (70 + 10 * np.random.default_rng(seed).permutation(12)).reshape(2, 2, 3).astype("u1")


def _spread(values, height, width):
    y, x = (2 * np.arange(side) // side for side in (height, width))
    return np.ascontiguousarray(values[y[:, None], x])


def picture(height=32, width=48, seed=0):
    return _spread(colours(seed), height, width)


def nv12(name, height=32, width=48, seed=0):
    """The luma, the chroma, and the quarters' colours by the standard."""
    samples = colours(seed) // (1, 2, 2) + (0, 64, 64)
    y, u, v = np.moveaxis(samples - (0.0, 128, 128), 2, 0)
    if not name.endswith("full"):
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    a, b, c, d = _PUBLISHED[name[7:10]]
    full = _spread(samples.astype("u1"), height, width)
    chroma = full[::2, ::2, 1:].reshape((height + 1) // 2, -1)
    return full[..., 0], chroma, np.dstack([y + a * v, y - b * u - c * v, y + d * u]).clip(0, 255)


def check(found, height=32, width=48, seed=0, expected=None, levels=0.02):
    """Each quarter must have each of its colours, to within so many grey levels."""
    assert len(found) == 12 and (np.diff(found.scores) <= 0).all()
    halves = found.boxes / ([width / 2, height / 2] * 2)
    corner = np.rint(halves[:, :2]).astype(int)
    np.testing.assert_allclose(halves, np.hstack([corner, corner + 1]), atol=1e-4)
    shares = np.zeros((2, 2, 3))
    shares[corner[:, 1], corner[:, 0], found.labels] = 255 * found.scores
    np.testing.assert_allclose(shares, colours(seed) if expected is None else expected, 0, levels)


def on_gpu(engine, base, view=None):
    """`base` on the GPU, seen as its `view` on the host is."""
    array, view = engine.to_device("frame", base), base if view is None else view
    address = array.layout["data"][0] + view.ctypes.data - base.ctypes.data
    interface = {**array.layout, "shape": view.shape, "strides": view.strides}
    return SimpleNamespace(
        __cuda_array_interface__={**interface, "data": (address, False)}, owner=array
    )
