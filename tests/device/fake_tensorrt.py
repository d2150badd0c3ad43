"""A stand-in for TensorRT's runtime that computes the test models with NumPy on a fake stream."""

import functools
import json
import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from tests.device import fake_cuda
from tests.device.fake_cuda import array_at
from tests.device.models import MODELS, PluginDetector
from trt_deform.building import builder
from trt_deform.formats import detector, engine_file, frame_profile
from trt_deform.library import backend
from trt_deform.operators import nodes
from trt_deform.runtime import memory
from trt_deform.system import driver as real_driver


def _named(name):
    return SimpleNamespace(name=name)


def build(source, target, options):
    """In place of builder.build. The ONNX file's name says which model it is."""
    description = getattr(MODELS.get(source.stem), "description", None)
    ranges, frames = {}, ()
    if description:
        ranges, frames = frame_profile.plan(source, description, options.shapes, options.batch)
    plan = b"ptrt" + json.dumps([source.stem, list(options.extra_outputs), ranges]).encode()
    engine_file.write(
        target,
        memoryview(plan),
        onnx=str(source),
        tensorrt=backend.version(),
        gpu="Fake Orin",
        arch=87,
        fp16=options.fp16,
        tf32=options.tf32,
        block_size="",
        shapes=ranges,
        frames=list(frames),
        detector=detector.for_record(source),
    )


class Library:
    def __init__(self):
        self.loaded = []

    def block_size(self, _):
        return nullcontext()

    def check_device(self):
        pass

    def take_loaded(self):
        loaded, self.loaded = self.loaded, []
        return loaded


class Engine:
    name = "Unnamed Network 0"
    device_memory_size = 1024
    had_context = False

    def __init__(self, driver, name, extra_outputs, ranges=None):
        self.driver, self.model = driver, MODELS[name]
        self.ranges = ranges or self.model.shapes
        self.outputs = {**self.model.outputs, **dict.fromkeys(extra_outputs, "float32")}
        self.types = {**{n: spec[0] for n, spec in self.model.inputs.items()}, **self.outputs}
        self.fixed = dict(getattr(self.model, "OUTPUT_SHAPES", ()))
        self.num_io_tensors = len(self.types)
        self.profile_users = weakref.WeakSet()
        self.layers = [f"{name}_node" for name in self.model.plugin_outputs]

    def get_tensor_name(self, index):
        return list(self.types)[index]

    def get_tensor_mode(self, name):
        return _named("OUTPUT" if name in self.outputs else "INPUT")

    def get_tensor_format(self, name):
        return _named("LINEAR")

    def get_tensor_location(self, name):
        return _named("DEVICE")

    def get_tensor_dtype(self, name):
        return _named({"float32": "FLOAT", "int32": "INT32", "uint8": "UINT8"}[self.types[name]])

    def get_tensor_shape(self, name):
        """Outputs that are not fixed have the rank of the first input."""
        if name in self.fixed:
            return [-1 if size == "n" else size for size in self.fixed[name]]
        _, shape = self.model.inputs.get(name) or next(iter(self.model.inputs.values()))
        return [-1 if isinstance(size, str) or name in self.outputs else size for size in shape]

    def get_tensor_profile_shape(self, name, index):
        return self.ranges[name]

    def _output_shape(self, name, inputs):
        first = next(iter(inputs.values()))
        return [first[0] if size == "n" else size for size in self.fixed.get(name, first)]

    def create_engine_inspector(self):
        return Inspector(self)

    def create_execution_context(self):
        context = Context(self)
        if not self.had_context:  # only the first is promised a profile
            context.set_optimization_profile_async(0, 0)
        self.had_context = True
        return context


class Inspector:
    """Every layer reads the engine's first input."""

    execution_context = None

    def __init__(self, engine):
        self.engine = engine

    def get_engine_information(self, form):
        layer = {}
        if self.execution_context:
            shape = next(iter(self.execution_context.inferred.values()))
            known = all(isinstance(size, int) for size in shape)
            described = "Row major linear FP32" if known else "N/A due to dynamic shapes"
            layer["Inputs"] = [{"Dimensions": shape, "Format/Datatype": described}]
        layer["Metadata"] = "[ONNX Layer: a]\x1e[ONNX Layer: b]"
        text = json.dumps({"Layers": [{"Name": name, **layer} for name in self.engine.layers]})
        return text.replace("\\u001e", "\x1e")  # as TensorRT 8.6 writes it


class Context:
    profiler = None
    active_optimization_profile = -1

    def __init__(self, engine):
        self.engine, self.addresses, self.allocators = engine, {}, {}
        self.shapes = {name: tuple(spec[1]) for name, spec in engine.model.inputs.items()}
        self.inferred, self.owner = dict(self.shapes), engine.driver.stack[-1]
        engine.driver.execution_contexts += 1

    def __del__(self):
        """Outside its CUDA context, TensorRT's would leave one current on the thread."""
        if self.engine.driver.stack[-1:] == [self.owner]:
            self.engine.driver.execution_contexts -= 1

    def set_optimization_profile_async(self, index, stream):
        """As in TensorRT 8.5, a profile serves one context until that is destroyed."""
        if self.engine.profile_users:
            raise RuntimeError("Error in set optimization profile async.")
        self.engine.profile_users.add(self)
        self.active_optimization_profile = index
        return True

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def infer_shapes(self):
        self.inferred = dict(self.shapes)

    def get_tensor_shape(self, name):
        self.infer_shapes()
        if self.engine.model is MODELS["nonzero"]:
            return 2, -1
        if len({shape[0] for shape in self.shapes.values()}) > 1:
            raise ValueError("__len__() should return >= 0")
        return self.engine._output_shape(name, self.shapes)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 256 == 0

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def execute_async_v3(self, stream):
        engine, shapes, addresses = self.engine, dict(self.shapes), dict(self.addresses)
        assert engine.driver.stack[-1] == self.owner, "invalid resource handle"
        if self.active_optimization_profile < 0:
            backend._record("Assertion mOptimizationProfile >= 0 failed.")
            return False
        allocators = self.allocators

        def work():
            inputs = {n: array_at(addresses[n], shapes[n], engine.types[n]) for n in shapes}
            for name in engine.outputs.keys() - allocators.keys():  # a layer writes as it reads
                shape = engine._output_shape(name, shapes)
                array_at(addresses[name], shape, np.int32)[...] = -1
            tensors = engine.model.compute(**inputs)
            for name, dtype in engine.outputs.items():
                array = np.asarray(tensors[name], dtype)
                if name in allocators:
                    addresses[name] = allocators[name].reallocate_output(name, 0, array.nbytes, 256)
                    if not addresses[name]:
                        return
                    allocators[name].notify_shape(name, array.shape)
                array_at(addresses[name], array.shape, dtype)[...] = array

        engine.driver.enqueue(stream, work)
        if self.allocators:
            engine.driver.cuStreamSynchronize(stream)
        for layer in [*engine.layers, "other"] if self.profiler else ():
            self.profiler.report_layer_time(layer, 0.01)
        return True


def module(driver, library):
    def deserialize(plan):
        try:
            engine = Engine(driver, *json.loads(plan[4:]))
        except ValueError:
            backend._record("Size specified in header does not match archive size")
            return None
        plan = {"op": nodes.CONV, "block_size": 128, "kernel": "fake", "tuned": False}
        library.loaded += [{"layer": layer, **plan} for layer in engine.layers]
        if isinstance(engine.model, PluginDetector):
            library.loaded.append({**plan, "layer": "image_node", "op": nodes.FRAME})
        return engine

    return SimpleNamespace(
        __name__="tensorrt",
        __version__="8.5.2.2",
        IOutputAllocator=object,
        IProfiler=object,
        LayerInformationFormat=SimpleNamespace(JSON=1),
        Runtime=lambda _: SimpleNamespace(deserialize_cuda_engine=deserialize),
    )


def install(monkeypatch):
    """Put the fakes in place of the driver, pycuda and TensorRT, and return the fake driver."""
    fake, library = fake_cuda.Driver(), Library()
    trt, cuda = module(fake, library), fake_cuda.pycuda(fake)
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=cuda))
    monkeypatch.setitem(sys.modules, "pycuda.driver", cuda)
    monkeypatch.setattr(real_driver, "_library", lambda: fake)
    monkeypatch.setattr(real_driver, "primary_context", real_driver.PrimaryContext)
    monkeypatch.setattr(memory, "gpu", functools.lru_cache(maxsize=None)(memory.Gpu))
    monkeypatch.setattr(backend, "tensorrt", lambda: trt)
    monkeypatch.setattr(backend, "logger", lambda: None)
    monkeypatch.setattr(backend, "load_plugins", lambda device: library)
    monkeypatch.setattr(builder, "build", build)
    return fake
