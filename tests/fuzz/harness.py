"""What every parser must do with any input: read it or refuse it, soon and in little memory.

The examples are the same in every run. TRT_DEFORM_FUZZ_SCALE=100 tries 100 times as many new ones.
"""

import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

from hypothesis import HealthCheck, settings

from trt_deform import Error, InternalError, ResourceError

MAX_CPU_SECONDS = 5
MAX_BYTES = 256 << 20


def examples(count):
    """The settings of a test with that many examples. A file in `tmp_path` serves them all."""
    scale = int(os.environ.get("TRT_DEFORM_FUZZ_SCALE", 0))
    return settings(
        max_examples=count * max(scale, 1),
        derandomize=not scale,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


class _Hang(BaseException):
    """No Exception, which a parser might catch and blame on its input."""


def _interrupt(*_):
    raise _Hang


@contextmanager
def _limited(seconds):
    """Limits CPU time, which a busy machine does not lengthen, and memory even if untouched."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, _interrupt)
    try:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_BYTES, limits[1]))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGPROF, handler)


def read_or_refused(parser, *arguments, seconds=MAX_CPU_SECONDS):
    """The parser's result, or None if it refused the input."""
    try:
        with _limited(seconds):
            return parser(*arguments)
    except _Hang as hang:
        raise AssertionError(f"no answer in {seconds} s") from hang
    except (InternalError, ResourceError):  # no input here is large enough to run out of memory
        raise
    except Error as refusal:
        assert refusal.cause
        return None


def written(path, data):
    path.write_bytes(data)
    return path
