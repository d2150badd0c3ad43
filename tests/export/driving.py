"""Writes the driving models that tests/engines/test_driving.py builds."""

from pathlib import Path

import torch

from trt_deform_export import export

from . import bevformer, sparse4d


class WithNeck(sparse4d.Head):
    """TensorRT gains nothing from an FP16 plugin whose maps come straight from FP32 inputs."""

    def __init__(self, form):
        super().__init__(form)
        self.neck = torch.nn.Conv2d(sparse4d.CHANNELS, sparse4d.CHANNELS, 3, padding=1)

    def forward(self, instance_feature, anchor, fine, coarse, projection_mat, image_wh):
        maps = (self.neck(m.flatten(0, 1)).reshape(m.shape) for m in (fine, coarse))
        return super().forward(instance_feature, anchor, *maps, projection_mat, image_wh)


def write(folder):
    for name, form in (("sparse4d_layer", 3), ("sparse4d_fallback", "fallback")):
        torch.manual_seed(0)
        first, *others = map(sparse4d.frame, range(3))
        model = WithNeck(form) if form == 3 else sparse4d.Head(form)
        export(model, first, Path(folder, f"{name}.onnx"), examples=others, strict=True)

    torch.manual_seed(0)
    _drive(bevformer.Encoder(), bevformer.frame, Path(folder, "bevformer_encoder.onnx"))
    model = bevformer.PerceptionTransformer()
    _drive(model, bevformer.moving_frame, Path(folder, "bevformer_ego_motion.onnx"))


def _drive(model, frame, path):
    """Each example's state is PyTorch's output at the one before."""
    frames, state = [], bevformer.state()
    for number in range(4):
        frames.append((*frame(number), state))
        with torch.no_grad():
            state = model(*frames[-1][:-1], state.clone())
    export(model, frames[0], path, output_names=["bev"], examples=frames[1:], strict=True)
