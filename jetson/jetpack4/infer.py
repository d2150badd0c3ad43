#!/usr/bin/env python3
"""Run an engine that has deformable plugins on JetPack 4.6: Python 3.6 and TensorRT 8.2.

    python3 infer.py model.engine input.npy -o outputs.npz

This file stands alone, and needs only what JetPack has: numpy, tensorrt and, for images, OpenCV.
"""

import argparse
import ctypes
import os
import shutil
import sys
import time
import zipfile
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Dict, Sequence, Union

import numpy as np

Arrays = Dict[str, np.ndarray]
DTYPES = {"FLOAT": "float32", "HALF": "float16"}  # the others are spelled as in NumPy


class Error(Exception):
    """A failure that the user can fix."""


class Engine:
    """A loaded engine, for use in `with` by one thread."""

    def __init__(self, path: str, library: str) -> None:
        import tensorrt as trt

        if int(trt.__version__.split(".")[0]) != 8:
            raise Error(f"This script is for TensorRT 8, not {trt.__version__}: use trt-deform.")
        self._driver = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self._cuda("cuInit", 0)
        self._cuda("cuDevicePrimaryCtxRetain", byref(context), c_int(0))
        self._cuda("cuCtxSetCurrent", context)

        self._logger = trt.Logger(trt.Logger.WARNING)
        trt.init_libnvinfer_plugins(self._logger, "")
        # For a library that was compiled without linking to TensorRT.
        ctypes.CDLL("libnvinfer.so.8", ctypes.RTLD_GLOBAL)
        ctypes.CDLL(os.path.abspath(library))  # registers the plugins
        self._runtime = trt.Runtime(self._logger)
        with open(path, "rb") as file:
            self._engine = self._runtime.deserialize_cuda_engine(file.read())
        if self._engine is None:
            raise Error(f"Cannot load {path}. Build it on this board, with build.sh.")
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise Error(f"There is not enough memory to run {path}.")

        self.inputs: Dict[str, int] = {}
        self.outputs: Dict[str, int] = {}
        for index in range(self._engine.num_bindings // self._engine.num_optimization_profiles):
            side = self.inputs if self._engine.binding_is_input(index) else self.outputs
            side[self._engine.get_binding_name(index)] = index
        self._addresses = [0] * self._engine.num_bindings
        self._sizes = [0] * self._engine.num_bindings

    def _cuda(
        self, function: str, *arguments: "Union[int, ctypes._CData, ctypes._CArgObject]"
    ) -> None:
        status = getattr(self._driver, function)(*arguments)
        if status:
            raise Error(f"{function} failed with CUDA error {status}.")

    def _dtype(self, index: int) -> str:
        name = self._engine.get_binding_dtype(index).name
        return DTYPES.get(name, name.lower())

    def shapes(self, name: str) -> Sequence[Sequence[int]]:
        """An input's smallest, usual and largest shape."""
        index = self.inputs[name]
        shape = tuple(self._engine.get_binding_shape(index))
        bounds = self._engine.get_profile_shape(0, index) if -1 in shape else [shape] * 3
        return [tuple(bound) for bound in bounds]

    def _buffer(self, index: int, array: np.ndarray) -> c_uint64:
        """GPU memory for a binding. It is kept between calls, and only ever grows."""
        size = max(array.nbytes, 1)
        if size > self._sizes[index]:
            self._free(index)
            address = c_uint64()
            self._cuda("cuMemAlloc_v2", byref(address), c_size_t(size))
            self._addresses[index], self._sizes[index] = address.value, size
        return c_uint64(self._addresses[index])

    def _free(self, index: int) -> None:
        if self._addresses[index]:
            self._driver.cuMemFree_v2(c_uint64(self._addresses[index]))
            self._addresses[index] = self._sizes[index] = 0

    def __call__(self, inputs: Arrays) -> Arrays:
        if set(inputs) != set(self.inputs):
            raise Error(f"Expected the inputs {sorted(self.inputs)}; got {sorted(inputs)}.")
        for name, index in self.inputs.items():
            array = np.require(inputs[name], self._dtype(index), "C")
            low, _, high = self.shapes(name)
            within = all(a <= size <= b for a, size, b in zip(low, array.shape, high))
            if array.ndim != len(low) or not within:
                raise Error(f"The input {name} has shape {array.shape}; expected {low} to {high}.")
            if -1 in tuple(self._engine.get_binding_shape(index)):
                self._context.set_binding_shape(index, array.shape)
            host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self._cuda("cuMemcpyHtoD_v2", self._buffer(index, array), host, size)

        outputs = {}
        for name, index in self.outputs.items():
            shape = tuple(self._context.get_binding_shape(index))
            if -1 in shape:
                raise Error("The inputs' shapes do not go together.")
            outputs[name] = np.empty(shape, self._dtype(index))
            self._buffer(index, outputs[name])
        # A copy from ordinary memory may return before it has reached the GPU.
        self._cuda("cuCtxSynchronize")
        if not self._context.execute_v2(self._addresses):
            raise Error("TensorRT could not run the engine; its log is above.")
        for name, array in outputs.items():
            host, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self._cuda("cuMemcpyDtoH_v2", host, self._buffer(self.outputs[name], array), size)
        return outputs

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        del self._context, self._engine
        for index in range(len(self._addresses)):
            self._free(index)


def read_image(path: str, shape: Sequence[int], imagenet: bool) -> np.ndarray:
    """RGB in [0, 1], stretched to an input's [N, 3, H, W]."""
    import cv2

    if len(shape) != 4 or shape[1] != 3:
        raise Error(f"An image cannot fill an input of shape {shape}. Give a .npy file.")
    image = cv2.imread(path)
    if image is None:
        raise Error(f"Cannot read {path} as an image.")
    pixels = cv2.resize(image, (shape[3], shape[2]), interpolation=cv2.INTER_AREA)[..., ::-1] / 255
    if imagenet:
        pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.broadcast_to(pixels.transpose(2, 0, 1), shape)


def read_inputs(engine: Engine, files: Sequence[str], imagenet: bool) -> Arrays:
    if len(files) == 1 and files[0].lower().endswith(".npz"):
        return dict(np.load(files[0], allow_pickle=False))
    if len(files) != len(engine.inputs):
        raise Error(f"Give a file for each of {list(engine.inputs)}, or one .npz file.")
    return {
        name: np.load(path, allow_pickle=False)
        if path.lower().endswith(".npy")
        else read_image(path, engine.shapes(name)[1], imagenet)
        for name, path in zip(engine.inputs, files)
    }


def check_output(path: str) -> None:
    """Only an empty file or other arrays are replaced: a slip after -o must not cost a model."""
    if not os.path.exists(path):
        return
    if os.path.isfile(path):
        if not os.path.getsize(path):
            return
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            # The exporter's examples are a .npz file too.
            is_examples = os.path.realpath(path).lower().endswith(".examples.npz")
            if all(name.endswith(".npy") for name in names) and not is_examples:
                return
    raise Error(f"{path} is not a .npz file of outputs, so it is not replaced. Name another file.")


def save(path: str, arrays: Arrays) -> None:
    """Whole or not at all. A link keeps leading to the file, and the file keeps its mode."""
    check_output(path)
    target = os.path.realpath(path)
    scratch = f"{target}.{os.getpid()}.npz"
    try:
        with open(scratch, "wb") as file:
            with suppress(OSError):  # a new file has no mode to keep, nor has one on FAT
                shutil.copymode(target, scratch)
            np.savez(file, **arrays)  # type: ignore[arg-type]
        os.replace(scratch, target)
    finally:
        with suppress(OSError):
            os.remove(scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run an engine that has deformable plugins.")
    parser.add_argument("engine")
    parser.add_argument("inputs", nargs="+", help="a .npy file or image for each input, or a .npz")
    parser.add_argument("-o", "--output", help="a .npz file for the outputs")
    parser.add_argument("--library", help="libtrt_deform.so (beside the engine)")
    parser.add_argument("--imagenet", action="store_true", help="use ImageNet's mean and std")
    options = parser.parse_args()
    library = options.library or os.path.join(os.path.dirname(options.engine), "libtrt_deform.so")
    try:
        if options.output:
            check_output(options.output)
        with Engine(options.engine, library) as engine:
            inputs = read_inputs(engine, options.inputs, options.imagenet)
            engine(inputs)  # the first call loads the kernels
            start = time.perf_counter()
            outputs = engine(inputs)
            print(f"{1000 * (time.perf_counter() - start):.2f} ms, copies included")
        for name, array in outputs.items():
            largest = f", largest at {array.argmax()}" if array.size else ""
            print(f"{name}: {array.dtype} {array.shape}{largest}")
        if options.output:
            save(options.output, outputs)
    except (Error, ImportError, OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
