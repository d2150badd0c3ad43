import json
import re

import pytest
import timm

from trt_deform.operators import nodes
from trt_deform.system import driver
from trt_deform_export import demo, demo_model

from .parity import operators


def test_the_trained_network_still_sees_a_cat():
    model, trained = demo_model.make_model()
    if not trained:
        pytest.skip("needs the pretrained ResNet-18")
    sizes = []
    model.layer3[0].conv1.conv.register_forward_pre_hook(
        lambda _, args: sizes.append(args[1].std())
    )
    assert "cat" in demo_model.labels()[model(demo_model.photograph()).argmax()]
    assert 0.05 < sizes[0] < 1


def test_offline(tmp_path, monkeypatch, capsys):
    def offline(name, pretrained=False, **options):
        if pretrained:
            raise ConnectionError
        return create(name, **options)

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", offline)
    assert demo.main(tmp_path, fp16=True) == 0
    printed = capsys.readouterr().out
    assert "using seeded weights" in printed and "Label:   none" in printed
    assert len(set(json.loads((tmp_path / "resnet18_dcn.labels.json").read_text())["labels"])) == 1
    assert ("engine was NOT run" in printed) == (not driver.device_count())
    assert 0 < float(re.search(r"Error: +(\S+)", printed)[1]) <= 2e-2
    assert operators(tmp_path / "resnet18_dcn.onnx").count(nodes.CONV) == 8
    assert (tmp_path / "resnet18_dcn.engine").stat().st_size > 10**7
