"""Tiny models for the runner's tests, each with the NumPy function that it computes."""

from dataclasses import asdict, dataclass

import numpy as np

from tests.device import onnx_writer
from tests.device.onnx_writer import node
from trt_deform import reference
from trt_deform.formats import detector, examples, frames
from trt_deform.operators import nodes
from trt_deform.operators.decode import Decode

ATTRIBUTES = {"padding": (1, 1, 1, 1)}
WEIGHT = np.random.default_rng(0).standard_normal((8, 3, 3, 8)).astype(np.float32) / 8
LARGEST_BATCH = 4


def relative_error(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def convolve(x, offset):
    return reference.compute(nodes.CONV, [x, offset, WEIGHT], ATTRIBUTES)


def conv_inputs(batch=1, seed=0):
    random = np.random.default_rng(seed)
    return {
        "x": random.standard_normal((batch, 8, 5, 6), np.float32),
        "offset": random.standard_normal((batch, 18, 5, 6), np.float32),
    }


def _conv_node(source, output):
    return node(nodes.CONV, [source, "offset", "weight"], [output], **ATTRIBUTES)


def _two_layers(x, offset):
    first = convolve(x, offset)
    second = convolve(first, offset)
    return {"first": first, "second": second, "y": np.maximum(second, 0)}


@dataclass
class Model:
    """`compute` gives the outputs, and the inner tensors too. The axis "n" is the batch."""

    nodes: list
    inputs: dict
    outputs: dict
    compute: object
    plugin_outputs: tuple = ()

    @property
    def shapes(self):
        return {
            name: [(batch, *shape[1:]) for batch in (1, 2, LARGEST_BATCH)]
            for name, (_, shape) in self.inputs.items()
            if "n" in shape
        }

    def write(self, path):
        outputs = {name: (dtype, None) for name, dtype in self.outputs.items()}
        constants = {"weight": WEIGHT} if self.plugin_outputs else {}
        path.write_bytes(onnx_writer.model(self.nodes, self.inputs, outputs, constants))
        return path

    def case(self, inputs):
        tensors = self.compute(**inputs)
        return examples.Case(
            inputs,
            {name: tensors[name] for name in self.outputs},
            {name: examples.sample(tensors[name]) for name in self.plugin_outputs},
        )


@dataclass
class WholeDetector(Model):
    """Its boxes are fixed parts of the frame, and its scores follow the brightest red."""

    PARTS = np.float32([[[1, 1, 4, 3], [4, 4, 7, 8], [0, 5, 2, 7], [0, 0, 0, 0]]]) / 8
    SCORES, LABELS = np.float32([[0.9, 0.5, 0.1, 0]]), np.float32([[1, 0, 1, 0]])
    OUTPUT_SHAPES = (("boxes", (1, 4, 4)), ("scores", (1, 4)), ("labels", (1, 4)), ("count", (1,)))
    description: object = None

    @property
    def shapes(self):
        return {"frame": self.description.frame_shapes()}

    @property
    def constants(self):
        return {
            "parts": self.PARTS,
            "weights": self.SCORES / 255,
            "classes": self.LABELS,
            "sides": np.int64([2, 1, 2, 1]),
            "red": np.int64([2 if self.description.frame_order == "bgr" else 0]),
            "zero": np.float32([0]),
            "three": np.float32([3]),
        }

    def write(self, path):
        outputs = {name: (self.outputs[name], shape) for name, shape in self.OUTPUT_SHAPES}
        described = onnx_writer.metadata(detector.KEY, self.description.to_json())
        model = onnx_writer.model(self.nodes, self.inputs, outputs, self.constants)
        path.write_bytes(model + described)
        return path


def _whole_detector(**settings):
    description = detector.Description(
        "detr", (8, 8), ("cat", "traffic light"), max_detections=4, **settings
    )

    def compute(frame):
        red = frame[..., 2 if description.frame_order == "bgr" else 0].max()
        return {
            "boxes": WholeDetector.PARTS * np.tile(frame.shape[2:0:-1], 2),
            "scores": WholeDetector.SCORES * red / 255,
            "labels": WholeDetector.LABELS,
            "count": [3],
        }

    graph = [
        node("Cast", ["frame"], ["pixels"], to=1),
        node("Shape", ["pixels"], ["shape"]),
        node("Gather", ["shape", "sides"], ["whole"]),
        node("Cast", ["whole"], ["size"], to=1),
        node("Gather", ["pixels", "red"], ["reds"], axis=3),
        node("ReduceMax", ["reds"], ["brightest"], axes=[1, 2, 3], keepdims=0),
        node("Mul", ["weights", "brightest"], ["scores"]),
        node("Mul", ["parts", "size"], ["boxes"]),
        node("Mul", ["zero", "brightest"], ["nothing"]),
        node("Add", ["classes", "nothing"], ["label_values"]),
        node("Cast", ["label_values"], ["labels"], to=6),
        node("Add", ["three", "nothing"], ["count_value"]),
        node("Cast", ["count_value"], ["count"], to=6),
    ]
    inputs = {"frame": (description.frame_type, (1, "h", "w", 3))}
    return WholeDetector(graph, inputs, _DETECTED, compute, description=description)


@dataclass
class PluginDetector(Model):
    """The two plugins, with nothing between them but a reshape.

    It has a box for each quarter of the frame, and a class for each colour. A score is how much of
    that colour the quarter has.
    """

    QUARTERS = np.float32([[[1, 1, 2, 2], [3, 1, 2, 2], [1, 3, 2, 2], [3, 3, 2, 2]]]) / 4
    description: object = None
    #: The batch of the tests' engine.
    batch: int = 1
    constants: dict = None
    shapes = None

    @property
    def OUTPUT_SHAPES(self):
        batch = self.inputs["frame"][1][0]
        sizes = {"boxes": (12, 4), "scores": (12,), "labels": (12,), "count": (1,), **_FURTHER}
        return tuple((name, (batch, *sizes[name])) for name in self.outputs)

    write = WholeDetector.write

    def frame_case(self, pictures):
        inputs = frames.inputs_for(pictures, self.description)
        tensors = self.compute(**inputs)
        outputs = {name: tensors[name].astype(dtype) for name, dtype in self.outputs.items()}
        return examples.Case(inputs, outputs, detector=self.description)


def _plugin_detector(axis="n", batch=LARGEST_BATCH, **settings):
    classes, settings = ("red", "green", "blue"), {"packed": True, **settings}
    description = detector.Description(
        "detr", (2, 2), classes, antialias=False, max_detections=12, **settings
    )
    prepare = description.preprocess
    decode = Decode(parts=2, size=(2, 2), threshold=description.threshold, max_detections=12)

    def compute(frame, frame_layout=None):
        image, placement = prepare.reference({"frame": frame, "layout": frame_layout})
        scores = image.reshape(-1, 3, 4).transpose(0, 2, 1)
        boxes = PluginDetector.QUARTERS.repeat(len(image), 0)
        found = decode.reference({"scores": scores, "boxes": boxes, "placement": placement})
        return dict(zip((*detector.OUTPUTS, "rows"), found), image=image)

    inputs = {"frame": ("int32", (axis, "words")), "frame_layout": ("int32", (axis, 5))}
    if not description.packed:
        inputs = {"frame": ("float32", (axis, "h", "w", 3))}
    graph = [
        node(prepare.op, list(inputs), ["image", "placement"], **asdict(prepare)),
        node("Reshape", ["image", "flat"], ["cells"]),
        node("Transpose", ["cells"], ["shares"], perm=[0, 2, 1]),
        node("ReduceMax", ["shares"], ["most"], axes=[2]),
        node("Mul", ["most", "zero"], ["nothing"]),
        node("Add", ["nothing", "quarters"], ["places"]),
        node(
            decode.op,
            ["shares", "places", "placement"],
            [*detector.OUTPUTS, "rows"],
            **asdict(decode),
        ),
    ]
    constants = {
        "flat": np.int64([0, 3, 4]),
        "zero": np.float32([0]),
        "quarters": PluginDetector.QUARTERS,
    }
    return PluginDetector(graph, inputs, _DETECTED, compute, (), description, batch, constants)


def _with_masks():
    """Its prototypes are its image, and its keypoints a box's corners, with its score."""
    steps = {"bias": 0.01, "crop": True, "drop_empty": True}
    model = _plugin_detector(**_SMALL, masks=steps, extras=("keypoints", "embeddings", "depth"))
    boxes_alone, random = model.compute, np.random.default_rng(3)
    tables = {
        "mask_coefficients": np.float32([[4, -3, 0], [-4, 0, 5], [1, 3, -4], [-1, -1, -1]]),
        "embeddings": random.standard_normal((4, 5), np.float32),
        "depth": np.float32([10, 20, 30, 40]),
    }

    def compute(frame, frame_layout):
        found = boxes_alone(frame, frame_layout)
        scores = found["scores"][..., None, None].repeat(2, 2)
        return {
            **found,
            **{name: table[found["rows"].astype(int)] for name, table in tables.items()},
            "mask_prototypes": found["image"],
            "keypoints": np.concatenate([found["boxes"].reshape(-1, 12, 2, 2), scores], 3),
        }

    model.nodes += [
        *(node("Gather", [f"{name}_table", "rows"], [name]) for name in tables),
        node("Relu", ["image"], ["mask_prototypes"]),
        node("Reshape", ["boxes", "pairs"], ["corners"]),
        node("Reshape", ["scores", "singles"], ["score"]),
        node("Concat", ["score", "score"], ["confidences"], axis=2),
        node("Concat", ["corners", "confidences"], ["keypoints"], axis=3),
    ]
    model.constants.update({f"{name}_table": table for name, table in tables.items()})
    model.constants.update(pairs=np.int64([0, 12, 2, 2]), singles=np.int64([0, 12, 1, 1]))
    model.outputs, model.compute = {**_DETECTED, **dict.fromkeys(_FURTHER, "float32")}, compute
    return model


_FURTHER = {
    "mask_coefficients": (12, 3),
    "mask_prototypes": (3, 2, 2),
    "keypoints": (12, 2, 3),
    "embeddings": (12, 5),
    "depth": (12,),
}
_DETECTED = {"boxes": "float32", "scores": "float32", "labels": "int32", "count": "int32"}
_SMALL = {"min_frame": (16, 16), "opt_frame": (32, 48), "max_frame": (64, 96)}
_CONV_INPUTS = {"x": ("float32", ("n", 8, 5, 6)), "offset": ("float32", ("n", 18, 5, 6))}
MODELS = {
    "conv": Model(
        [_conv_node("x", "y")],
        _CONV_INPUTS,
        {"y": "float32"},
        lambda x, offset: {"y": convolve(x, offset)},
        ("y",),
    ),
    "layers": Model(
        [_conv_node("x", "first"), _conv_node("first", "second"), node("Relu", ["second"], ["y"])],
        _CONV_INPUTS,
        {"y": "float32"},
        _two_layers,
        ("first", "second"),
    ),
    "image": Model(
        [node("Neg", ["x"], ["y"])],
        {"x": ("float32", ("n", 3, 4, 6))},
        {"y": "float32"},
        lambda x: {"y": -x},
    ),
    "integers": Model(
        [node("Add", ["a", "out"], ["sum"]), node("Sub", ["a", "out"], ["difference"])],
        {"a": ("int32", ("n", 3)), "out": ("int32", ("n", 3))},
        {"sum": "int32", "difference": "int32"},
        lambda a, out: {"sum": a + out, "difference": a - out},
    ),
    "detector": _whole_detector(),
    "small_detector": _whole_detector(**_SMALL, resize="letterbox", frame_order="bgr"),
    "float_detector": _whole_detector(**_SMALL, frame_type="float32"),
    "packed": _plugin_detector(),
    "packed_single": _plugin_detector(1, 1, **_SMALL, frame_order="bgr"),
    "packed_fixed": _plugin_detector(3, 3, **_SMALL),
    "with_masks": _with_masks(),
    "float_batch": _plugin_detector(**_SMALL, packed=False, frame_type="float32"),
    "nonzero": Model(
        [node("NonZero", ["x"], ["found"]), node("Cast", ["found"], ["y"], to=1)],
        {"x": ("float32", (2, 50))},
        {"y": "float32"},
        lambda x: {"y": np.array(np.nonzero(x))},
    ),
}


def _normal(*shape):
    return np.random.default_rng(len(shape) + shape[-1]).standard_normal(shape, np.float32)


def _conv(dtype):
    inputs = {name: array.astype(dtype) for name, array in conv_inputs(2).items()}
    return {**inputs, "weight": WEIGHT.astype(dtype)}, ATTRIBUTES


def _aggregate(dtype):
    shapes = {"x": (2, 5, 6, 32), "offset": (2, 5, 6, 36), "mask": (2, 5, 6, 18)}
    attributes = {"padding": (1, 1), "groups": 2, "offset_scale": 1.5}
    return {name: _normal(*shape).astype(dtype) for name, shape in shapes.items()}, attributes


def _attn(dtype):
    inputs = {
        "value": _normal(2, 36, 2, 16).astype(dtype),
        "shapes": np.int32([[5, 6], [2, 3]]),
        "locations": 0.5 + _normal(2, 7, 2, 5, 2) / 3,
        "weights": _normal(2, 7, 2, 5).astype(dtype),
    }
    return inputs, {"points": (3, 2)}


def _multiview(dtype):
    inputs = {
        "features": _normal(2, 72, 32).astype(dtype),
        "shapes": np.int32([[[5, 6], [2, 3]]] * 2),
        "starts": np.int32([[0, 30], [36, 66]]),
        "locations": 0.5 + _normal(2, 7, 3, 2, 2) / 2,
        "weights": _normal(2, 7, 3, 2, 2, 4).astype(dtype),
    }
    return inputs, {}


#: For each operator, a function from a float type to a node's inputs and attributes.
OPERATORS = {
    nodes.CONV: _conv,
    nodes.AGGREGATE: _aggregate,
    nodes.ATTN: _attn,
    nodes.MULTIVIEW: _multiview,
}
