"""The harness fails on each thing that a parser must not do."""

import re

import pytest

from trt_deform import InputError, InternalError, ResourceError

from .harness import MAX_BYTES, read_or_refused


def throw(error):
    raise error


def test_a_result_and_a_refusal_pass():
    assert read_or_refused(int, "7") == 7
    assert read_or_refused(throw, InputError("No.")) is None


@pytest.mark.parametrize("error", [KeyError(1), InternalError("Ours."), ResourceError("Memory.")])
def test_another_exception_fails(error):
    with pytest.raises(type(error)):
        read_or_refused(throw, error)


def test_a_hang_fails():
    with pytest.raises(AssertionError, match="no answer"):
        read_or_refused(re.fullmatch, "(a+)+b", "a" * 64, seconds=0.05)


def test_a_huge_allocation_fails_and_the_limit_is_then_lifted():
    with pytest.raises(MemoryError):
        read_or_refused(bytes, 4 * MAX_BYTES)
    assert len(bytes(4 * MAX_BYTES)) > MAX_BYTES
