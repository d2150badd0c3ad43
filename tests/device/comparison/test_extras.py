"""Masks, keypoints and embeddings: a right engine's noise passes, and seeded corruptions fail."""

from dataclasses import replace

import numpy as np
import pytest

from trt_deform import VerificationError, verify
from trt_deform.comparison.compare import compare_case
from trt_deform.formats import examples
from trt_deform.formats.detector import Description
from trt_deform.formats.examples import Case

K, C, CELLS, FRAME = 24, 32, 32, (240, 320)
EXTRAS = ("keypoints", "embeddings", "depth")
DETR = Description("detr", (128, 128), ("a",), threshold=0.1, masks={}, extras=EXTRAS)
YOLO = replace(DETR, head="yolo", iou=0.7, resize="letterbox", masks={"crop": True})
#: A tolerance, the relative noise of a right engine, and whether it is INT8.
PRECISIONS = {"fp32": (1e-4, 1e-5, False), "fp16": (0.02, 0.005, False), "int8": (0.1, 0.03, True)}


def scene(config, count, seed=0):
    """Round objects in their boxes. Their logits are mixed into factors by a rotation."""
    random = np.random.default_rng(seed)
    centres, radii = random.uniform(0.25, 0.75, (K, 2)), random.uniform(0.12, 0.2, (K, 1))
    start, inner, _ = np.reshape(config.preprocess.placement(*FRAME), (3, 2, 1, 1))
    places = ((4 * np.indices((CELLS, CELLS)) + 2 - start) / inner)[::-1]
    distances = np.linalg.norm(places - centres[..., None, None], axis=1) / radii[..., None]
    turn = np.linalg.qr(random.normal(size=(C, K)))[0]
    points = (centres[:, None] + radii[:, None] * random.uniform(-1, 1, (K, 17, 2))) * FRAME[::-1]
    used = np.arange(K) < count
    outputs = {
        "boxes": np.hstack([centres - radii, centres + radii]) * (FRAME[::-1] * 2) * used[:, None],
        "scores": np.linspace(0.95, 0.4, K) * used,
        "labels": np.zeros(K),
        "count": [count],
        "mask_coefficients": turn.T,
        "mask_prototypes": np.tensordot(turn, 8 * np.tanh(2 * (0.8 - distances)), 1),
        "keypoints": np.dstack([points, random.uniform(0.1, 1, (K, 17))]),
        "embeddings": random.normal(size=(K, 32)),
        "depth": random.uniform(5, 50, K),
    }
    return {name: np.float32(array)[None] for name, array in outputs.items()}


def noisy(outputs, noise, seed=1):
    random, changed = np.random.default_rng(seed), {n: a.copy() for n, a in outputs.items()}
    for name in ("mask_coefficients", "mask_prototypes", "embeddings", "depth"):
        changed[name] *= 1 + noise * random.normal(size=outputs[name].shape)
    changed["keypoints"] += noise * random.normal(size=(K, 17, 3)) * [30, 30, 0.3]
    return changed


def failures(got, want, config, precision="fp16"):
    tolerance, _, int8 = PRECISIONS[precision]
    case = Case({"frame": np.zeros((1, *FRAME, 3), "u1")}, want, detector=config, int8=int8)
    return [result.name for result in compare_case(got, case, tolerance) if not result.passed]


def with_row(array, row, value):
    array = array.copy()
    array[0, row] = value
    return array


def test_a_box_that_bounds_its_mask_may_reach_to_a_faint_speck_and_no_further():
    config = replace(DETR, masks={"bounds": True, "grid": (96, 96)})
    want = scene(config, 10)
    logits = np.tensordot(want["mask_coefficients"][0], want["mask_prototypes"][0], 1)
    want["mask_coefficients"], want["mask_prototypes"] = np.eye(K)[None], logits[None]
    x1, y1, x2, y2 = want["boxes"][0, 0]
    left, lower = (
        {**want, "boxes": with_row(want["boxes"], 0, box)}
        for box in ((10, y1, x2, y2), (x1, y1, x2, y2 + 20))
    )
    assert failures(left, want, config) == ["boxes"]
    logits[0, int(y1 + y2) // 15, 1] = -0.01
    assert not failures(left, want, config)
    assert failures(left, want, DETR) == failures(lower, want, config) == ["boxes"]


CORRUPTIONS = {
    "mask_prototypes": {
        "empty": lambda x: 0 * x,
        "transposed": lambda x: x.swapaxes(2, 3),
        "moved by two cells": lambda x: np.roll(x, 2, 3),
        "channels in another order": lambda x: x[:, ::-1],
        "another frame's": lambda x: scene(DETR, K, 9)["mask_prototypes"],
        "NaN": lambda x: with_row(x, 3, np.nan),
        "smaller": lambda x: x[..., 1:],
    },
    "mask_coefficients": {
        "a row late": lambda x: np.roll(x, 1, 1),
        "the best one lost": lambda x: with_row(x, 0, 0),
        "negated": lambda x: -x,
        "a channel short": lambda x: x[..., 1:],
    },
    "keypoints": {
        "x for y": lambda x: x[..., [1, 0, 2]],
        "in the network's pixels": lambda x: x * [0.4, 0.4, 1],
        "moved by 12 pixels": lambda x: np.add(x, [12, 0, 0]),
        "left for right": lambda x: x[:, :, ::-1],
        "one point lost": lambda x: x * (np.arange(17) != 4)[:, None],
        "logits for confidences": lambda x: x * [1, 1, 4] - [0, 0, 2],
        "a row late": lambda x: np.roll(x, 1, 1),
    },
    "embeddings": {
        "a row late": lambda x: np.roll(x, 1, 1),
        "the best one lost": lambda x: with_row(x, 0, 0),
        "scaled": lambda x: 1.25 * x,
        "infinite": lambda x: with_row(x, 0, np.inf),
    },
    "depth": {"scaled": lambda x: 0.7 * x},
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("config", "count"), [(DETR, 20), (YOLO, 20), (YOLO, 1), (DETR, 3)])
def test_noise_passes_and_each_corruption_fails(config, count, precision):
    want = scene(config, count)
    for seed in range(3):
        got = noisy(want, PRECISIONS[precision][1], seed)
        assert not failures(got, want, config, precision)
    for name, kinds in CORRUPTIONS.items():
        for kind, corrupt in kinds.items():
            failed = failures({**got, name: corrupt(got[name])}, want, config, precision)
            assert name[:4] in [each[:4] for each in failed], (name, kind)
        assert failures({n: got[n] for n in got if n != name}, want, config, precision)


def test_masks_that_all_grow_fail_in_int8():
    want = scene(YOLO, 20)
    got = noisy(want, 0.03)
    assert failures(got, want, YOLO, "int8") == []
    lift = np.tensordot(want["mask_coefficients"][0].sum(0), np.ones((CELLS, CELLS)), 0)
    got["mask_prototypes"] += 0.65 * lift
    assert failures(got, want, YOLO, "int8") == ["masks"]


def test_only_the_product_and_the_counted_rows_matter():
    got = scene(DETR, 5)
    logits = np.tensordot(got["mask_coefficients"][0], got["mask_prototypes"][0], 1)
    want = {**got, "mask_coefficients": np.eye(K)[None], "mask_prototypes": logits[None]}
    for name in ("mask_coefficients", *EXTRAS):
        got[name] = with_row(got[name], slice(5, None), np.nan)
    assert not failures(got, want, DETR, "fp32")
    assert not failures(scene(DETR, 0, 1), scene(DETR, 0, 2), DETR)


def test_rows_with_one_box_and_score_are_paired_by_what_comes_with_them():
    want = scene(DETR, 12)
    want["boxes"][0, :12], want["scores"][0, :12] = want["boxes"][0, 0], 0.5
    order = [*range(12)[::-1], *range(12, K)]
    got = {**want, **{name: want[name][:, order] for name in ("mask_coefficients", *EXTRAS)}}
    assert not failures(got, want, DETR)
    assert failures({**got, "keypoints": want["keypoints"]}, want, DETR)


def test_a_tie_may_give_one_row_another_anchors_values_if_it_moves_the_box():
    want = scene(YOLO, 5)
    got = {**want, "embeddings": with_row(want["embeddings"], 0, 1)}
    moved = {**got, "boxes": with_row(want["boxes"], 0, want["boxes"][0, 0] + 2)}
    assert not failures(moved, want, YOLO)
    assert failures(got, want, YOLO) == failures(moved, want, DETR) == ["embeddings"]


def test_a_few_keypoints_of_a_heat_map_may_jump():
    want, peaks = scene(DETR, 5), replace(DETR, head="centernet")
    for jumps, config, passes in ((2, peaks, True), (3, peaks, False), (1, DETR, False)):
        got = {**want, "keypoints": want["keypoints"].copy()}
        got["keypoints"][0, :, :jumps, 0] += 20
        assert passes != bool(failures(got, want, config))


def test_examples_in_which_nothing_was_found_prove_nothing(tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"")
    case = Case({"frame": np.zeros((1, *FRAME, 3), "u1")}, scene(DETR, 0), detector=DETR)
    examples.save(tmp_path / "m.onnx", examples.Examples([case], tolerance=1e-4))
    with pytest.raises(VerificationError, match="Nothing could be checked"):
        verify(tmp_path / "m.onnx", outputs=case.outputs)
