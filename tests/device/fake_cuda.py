"""Stand-ins for libcuda and pycuda on host memory, strict where a real GPU would be.

Work on a stream only happens when something waits for it, so a missing wait gives wrong numbers.
"""

import ctypes
import itertools
import os
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

PRIMARY = 0x1000  # plus the GPU's number
NOT_READY = 600


def _value(argument):
    return getattr(argument, "value", argument) or 0


def _answer(pointer, value):
    pointer._obj.value = value
    return 0


def array_at(address, shape, dtype=np.float32):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))


class Driver:
    """The `cu…` methods are libcuda's."""

    def __init__(self):
        self.allocations = {}  # address: (memory, GPU)
        self.allocation_count = 0
        self.gpus, self.integrated = 1, False
        self.graphs, self.events = {}, {}
        self.execution_contexts = 0
        self._queues, self._captures = defaultdict(list), {}
        self._stacks = defaultdict(list)
        self._handles = itertools.count(0x2000)
        self._lock = threading.RLock()
        self.largest_allocation = float("inf")
        self._destroyed, self._freed, self._process = set(), [], os.getpid()

    def check_process(self):
        """Destructors cannot raise, so this complains on stderr, as pycuda's do."""
        if os.getpid() != self._process:
            print("ERROR: CUDA was used in a forked child", file=sys.stderr)

    def _stream(self, argument):
        assert _value(argument) not in self._destroyed, "the stream was destroyed"
        return 0 if _value(argument) == 1 else _value(argument)  # two names of the default stream

    @property
    def stack(self):
        self.check_process()
        return self._stacks[threading.get_ident()]

    def allocate(self, size):
        if size > self.largest_allocation:
            raise MemoryError("cuMemAlloc failed: out of memory")
        memory = np.full(size + 256, 0xFF, np.uint8)  # NaN, until something is written
        memory = memory[-memory.ctypes.data % 256 :][:size]
        self.allocations[memory.ctypes.data] = memory, self.stack[-1] - PRIMARY
        self.allocation_count += 1
        return memory

    def free(self, address):
        """Does not wait: work that is still queued finds NaN."""
        memory, gpu = self.allocations.pop(address)
        assert gpu == self.stack[-1] - PRIMARY
        memory[...] = 0xFF
        self._freed.append(memory)

    def enqueue(self, stream, work):
        assert self.stack, "no current context"
        with self._lock:
            self._captures.get(stream, self._queues[stream]).append(work)
        return 0

    def _run(self, stream, event=None):
        with self._lock:
            queue = self._queues[stream]
            while queue and (event is None or event in queue):
                queue.pop(0)()
        return 0

    def cuGetErrorString(self, status, text):
        return _answer(text, b"invalid value")

    def cuDeviceGetCount(self, count):
        return _answer(count, self.gpus)

    def cuDeviceGet(self, device, index):
        return _answer(device, index)

    def cuDeviceGetName(self, name, length, device):
        name.value = b"Fake Orin"
        return 0

    def cuDeviceGetAttribute(self, value, code, device):
        return _answer(value, {16: 8, 18: int(self.integrated), 19: 1, 75: 8, 76: 7}[code])

    def cuDeviceTotalMem_v2(self, size, device):
        return _answer(size, 8 << 30)

    def cuMemGetInfo_v2(self, free, total):
        return _answer(free, (8 << 30) - sum(m.size for m, _ in self.allocations.values()))

    def cuDevicePrimaryCtxRetain(self, context, device):
        return _answer(context, PRIMARY + device)

    def cuCtxCreate_v2(self, context, flags, device):
        self.stack.append(next(self._handles))
        return _answer(context, self.stack[-1])

    def cuCtxDestroy_v2(self, context):
        self.stack.remove(context.value)
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.stack.append(_value(context))
        return 0

    def cuCtxPopCurrent_v2(self, context):
        return _answer(context, self.stack.pop())

    def cuCtxGetCurrent(self, context):
        return _answer(context, self.stack[-1] if self.stack else 0)

    def cuPointerGetAttribute(self, index, code, address):
        for start, (memory, gpu) in list(self.allocations.items()):
            if start <= address.value < start + memory.size:
                return _answer(index, {9: gpu, 11: start}[code])
        return 1

    def cuMemcpyAsync(self, destination, source, size, stream):
        arguments = destination.value, source.value, size.value
        return self.enqueue(self._stream(stream), lambda: ctypes.memmove(*arguments))

    def cuStreamCreate(self, stream, flags):
        return _answer(stream, next(self._handles))

    def cuStreamSynchronize(self, stream):
        if self._stream(stream) in self._captures:
            self._captures[self._stream(stream)].append(None)  # which spoils the capture
            return 900
        return self._run(self._stream(stream))

    def cuStreamQuery(self, stream):
        return NOT_READY if self._queues[self._stream(stream)] else 0

    def cuStreamDestroy_v2(self, stream):
        self._destroyed.add(self._stream(stream))
        return 0

    def cuLaunchHostFunc(self, stream, function, argument):
        """The tests only use this to hold a stream up, which these streams are anyway."""
        return self.enqueue(self._stream(stream), lambda: None)

    def cuEventCreate(self, event, flags):
        _answer(event, next(self._handles))
        self.events[event._obj.value] = None
        return 0

    def cuEventDestroy_v2(self, event):
        del self.events[event.value]
        return 0

    def cuEventRecord(self, event, stream):
        self.events[event.value] = self._stream(stream), lambda: None
        return self.enqueue(*self.events[event.value])

    def cuEventQuery(self, event):
        stream, marker = self.events[event.value]
        return NOT_READY if marker in self._queues[stream] else 0

    def cuEventSynchronize(self, event):
        return self._run(*self.events[event.value])

    def cuStreamWaitEvent(self, stream, event, flags):
        recorded = self.events[event.value]
        return self.enqueue(self._stream(stream), lambda: self._run(*recorded))

    def cuStreamBeginCapture_v2(self, stream, mode):
        self._captures[stream.value] = []
        return 0

    def cuStreamEndCapture(self, stream, graph):
        work = self._captures.pop(stream.value)
        if None in work:
            return 901
        _answer(graph, next(self._handles))
        self.graphs[graph._obj.value] = work
        return 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        _answer(executable, next(self._handles))
        self.graphs[executable._obj.value] = self.graphs[graph.value]
        return 0

    def cuGraphLaunch(self, executable, stream):
        work = self.graphs[executable.value]
        return self.enqueue(self._stream(stream), lambda: [step() for step in work])

    def cuGraphDestroy(self, graph):
        del self.graphs[graph.value]
        return 0

    cuGraphExecDestroy = cuGraphDestroy


def pycuda(driver):
    """The module pycuda.driver, with its own context stack and the way that it switches."""
    stacks = defaultdict(list)

    class Context:
        def __init__(self, handle):
            self.handle = handle

        def push(self):
            own = stacks[threading.get_ident()]
            if own:
                driver.stack.pop()
            own.append(self.handle)
            driver.stack.append(self.handle)

        def __del__(self):
            driver.check_process()

        @staticmethod
        def pop():
            own = stacks[threading.get_ident()]
            own.pop()
            driver.stack[-1:] = own[-1:]

    class Allocation:
        def __init__(self, size):
            assert stacks[threading.get_ident()], "pycuda has no current context"
            self.address = driver.allocate(size).ctypes.data
            self.__array_interface__ = {
                "version": 3,
                "shape": (size,),
                "typestr": "|u1",
                "data": (self.address, False),
            }

        def __int__(self):
            return self.address

        get_device_pointer = __int__

        def __del__(self):
            driver.check_process()

        def free(self):
            assert stacks[threading.get_ident()], "pycuda has no current context"
            driver.free(self.address)

    return SimpleNamespace(
        init=lambda: None,
        Error=MemoryError,
        MemoryError=MemoryError,
        Context=Context,
        Device=lambda i: SimpleNamespace(retain_primary_context=lambda: Context(PRIMARY + i)),
        Stream=lambda flags=0: SimpleNamespace(handle=next(driver._handles)),
        host_alloc_flags=SimpleNamespace(DEVICEMAP=2),
        mem_alloc=Allocation,
        pagelocked_empty=lambda size, dtype, mem_flags: np.asarray(Allocation(size)),
    )
