"""The checkpoint reader and its restricted unpickler, against torch's and pickle's own writers."""

import argparse
import io
import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

torch = pytest.importorskip("torch")

from safetensors.torch import save as save_safetensors  # noqa: E402

from trt_deform_export.loading import checkpoint  # noqa: E402

from .damage import damaged  # noqa: E402
from .harness import examples, read_or_refused, written  # noqa: E402


def saved(contents, **options):
    file = io.BytesIO()
    torch.save(contents, file, **options)
    return file.getvalue()


WRITERS = {
    "zip": saved,
    "zip, protocol 4": lambda contents: saved(contents, pickle_protocol=4),
    "before torch 1.6": lambda contents: saved(contents, _use_new_zipfile_serialization=False),
    "pickle, protocol 2": lambda contents: pickle.dumps(contents, 2),
    "pickle, protocol 5": lambda contents: pickle.dumps(contents, 5),
}
TENSORS = {"w": torch.arange(6.0).reshape(2, 3).T, "n": torch.tensor(7)}
#: As a trainer leaves it. torch's weights-only loader refuses this, and our unpickler takes over.
TRAINED = {"args": argparse.Namespace(lr=0.1), "mean": np.ones(2), "model": torch.nn.PReLU()}
VALID = [write(contents) for write in WRITERS.values() for contents in (TENSORS, TRAINED)]
VALID.append(save_safetensors({name: tensor.contiguous() for name, tensor in TENSORS.items()}))


def read(folder, data):
    return read_or_refused(checkpoint.read, written(folder / "weights.pth", data))


def test_the_undamaged_files_are_read(tmp_path):
    assert [len(read(tmp_path, data).entries) for data in VALID] == [2] * len(VALID)


def replaced(data, old, new):
    assert old in data
    return data.replace(old, new, 1)


HUGE = b"\xff\xff\xff\x7f"
OLD = WRITERS["before torch 1.6"]({"w": torch.zeros(77)})


@examples(300)
@given(damaged(st.sampled_from(VALID)) | st.binary(max_size=40))
@example(replaced(OLD, b"X\x01\0\0\0w", b"X" + HUGE + b"w"))  # the length of a name
@example(replaced(OLD, b"KMN", b"J" + HUGE + b"N"))  # the size of a storage
@example(replaced(pickle.dumps({"w": 1}, 2), b"q\0", b"r" + HUGE))  # a memo index
@example(replaced(pickle.dumps(b"w", 5), b"C\x01", b"\x8e" + HUGE * 2))  # the length of bytes
def test_a_damaged_file_is_read_or_refused(tmp_path, data):
    read(tmp_path, data)


values = arrays(
    st.sampled_from(["float16", "float32", "float64", "int64", "uint8", "bool"]),
    array_shapes(min_dims=0, min_side=0, max_side=3),
)
keys = st.text("abc_0", min_size=1, max_size=3)


@pytest.mark.parametrize("writer", WRITERS)
@examples(10)
@given(st.dictionaries(keys, st.tuples(values, st.booleans()), max_size=3), st.booleans())
def test_what_was_saved_is_read_back(tmp_path, writer, stored, with_object):
    expected = {f"model.{key}": array.T for key, (array, _) in stored.items()}
    model = {k: torch.from_numpy(a.T) if as_tensor else a.T for k, (a, as_tensor) in stored.items()}
    contents = {"model": model, "args": argparse.Namespace(lr=0.1) if with_object else None}
    entries = read(tmp_path, WRITERS[writer](contents)).entries
    assert entries.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(entries[name].value), array, strict=True)
