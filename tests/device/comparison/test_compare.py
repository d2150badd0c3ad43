import numpy as np
import pytest

from trt_deform import InputError
from trt_deform.comparison.compare import compare
from trt_deform.formats.orders import Order, along_axis_1

FP16 = 2e-2


def only(actual, expected, tolerance=1e-3, orders=(), **options):
    return compare({"y": actual}, {"y": expected}, tolerance, orders, **options)[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def noisy(array, size=2e-3):
    return array * (1 + size * normal(*array.shape, seed=9))


def changed(array, index, value):
    array = array.copy()
    array[index] = value(array[index]) if callable(value) else value
    return array


def table(images=4, rows=200, seed=0):
    """Boxes in pixels, a score that falls steeply, and a class."""
    random = np.random.default_rng(seed)
    scores = np.broadcast_to(0.9 * 0.95 ** np.arange(rows)[:, None], (images, rows, 1))
    labels = random.integers(0, 1000, (images, rows, 1))
    return np.concatenate([1920 * random.random((images, rows, 4)), scores, labels], -1)


def top_k(images=4, edge=20, spare=10, names="y", ragged=False):
    axes, lists = ({name: [axis] for name in names} for axis in (1, 0))
    return [Order(axes, lists, [edge] * images, [spare] * images, ragged)]


def test_the_error_is_relative_to_the_reference():
    assert only([3.0, 4.04], [3, 4.0]).error == pytest.approx(0.01)
    assert only([3, 4.003], [3, 4.0]).passed
    assert only([0, 0], [0, 0]).passed
    assert not only([0, 1], [0, 0]).passed


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([np.nan], [np.nan]), ([np.nan], [1]), ([np.inf], [1]), ([[1]], [1]), ([1], [-np.inf])],
)
def test_what_never_passes(actual, expected):
    assert not only(actual, expected, FP16).passed


def test_a_missing_output_fails():
    assert compare({}, {"y": [1]}, 1)[0].detail == "is missing"


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4, -100])
def test_masked_values_must_agree_and_hide_nothing(mask):
    want = normal(2, 50, 12)
    want[..., 8:] += mask
    with np.errstate(over="ignore"):
        assert only(want.astype(np.float16), want, FP16).passed
    assert only(want.clip(-65504), want, FP16).passed
    assert not only(changed(want, np.s_[..., :8], lambda x: 1.1 * x), want, FP16).passed
    assert not only(changed(want, np.s_[1, 7, 9], 0), want, FP16).passed
    assert not only(changed(want, np.s_[1, 7, 2], mask), want, FP16).passed
    assert not only(changed(want, np.s_[..., 8:], -mask), want, FP16).passed


def test_an_overflow_is_not_a_mask():
    want = np.array([[1.0, 2, 3, 2e5]])
    assert not only([[1, 2, 3, np.inf]], want, FP16).passed
    assert not only([[1, 2, 3, 65504]], want, FP16).passed


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 32, 20, 24), 1), ((3, 40, 40, 8), 3), ((3, 84, 2000), 1), ((3, 100, 32), 2)],
)
def test_each_channel_of_each_image_has_its_own_scale(shape, axis):
    scales = np.ones(shape[axis])
    scales[:2] = 600
    want = np.moveaxis(np.moveaxis(normal(*shape), axis, -1) * scales, -1, axis)
    want[2] /= 100
    assert only(noisy(want), want, FP16).passed
    place = (1, *[slice(None)] * (axis - 1), 5)
    result = only(changed(want, place, 0), want, FP16)
    assert not result.passed and f"image 1, column 5 of axis {axis}" in result.detail
    result = only(changed(want, 2, lambda x: 1.05 * x), want, FP16)
    assert not result.passed and "image 2" in result.detail


def test_images_are_found_in_a_stack_of_layers():
    want = normal(6, 3, 50, 4)
    assert "image 2" in only(changed(want, np.s_[:, 2], 0), want, batch=3).detail


def test_values_near_zero_have_a_floor():
    maps = changed(normal(1, 32, 16, 16), np.s_[:, 3], 1e-7)
    assert only(maps + 1e-3 * normal(*maps.shape, seed=1), maps, FP16).passed
    logits = changed(50 * normal(2, 1000), np.s_[:, 7], 1e-4)
    assert only(logits + 0.2 * normal(2, 1000, seed=1), logits, FP16).passed
    assert only(np.zeros(100), 1e-9 * normal(100), 1e-4).passed
    assert not only(changed(logits, np.s_[1, 7], 25), logits, FP16).passed


def test_a_lone_score_beside_its_box_is_seen():
    want = np.array([[400.5, 300.2, 610.7, 420.1, 0.8]])
    assert only(noisy(want), want, FP16).passed
    assert not only(changed(want, np.s_[0, 4], 0.6), want, FP16).passed


def test_a_wrong_stripe_of_a_map_is_seen():
    want = normal(1, 8, 2000, 16)
    assert not only(changed(want, np.s_[:, :, 77], lambda x: 1.3 * x), want, FP16).passed


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_whole_numbers_count_mismatches(dtype):
    want = np.random.default_rng(0).integers(900, 1000, (2, 64, 64)).astype(dtype)
    assert only(changed(want, np.s_[:, 0, :20], 0), want, FP16).passed
    assert not only(changed(want, np.s_[:, 0, :20], 0), want, 1e-4).passed
    result = only(changed(want, np.s_[1, :4], lambda x: x + 1), want, FP16)
    assert not result.passed and "image 1 has 256 of 4096" in result.detail


def test_rounded_measurements_may_differ_by_one():
    exact = 100 + 500 * np.random.default_rng(0).random((1, 300, 4))
    want = np.rint(exact).astype(int)
    assert only(np.rint(noisy(exact, 4e-4)), want, FP16).passed
    assert not only(np.rint(noisy(exact, 4e-4)), want, 1e-4).passed
    assert not only(want + 1, want, FP16).passed


def test_a_small_foreground_cannot_be_lost():
    want = changed(np.zeros((1, 100, 100), bool), np.s_[0, :10, :10], True)
    assert only(changed(want, np.s_[0, 0, :3], False), want, FP16).passed
    assert not only(np.zeros_like(want), want, FP16).passed


def test_rows_are_matched_jointly_and_one_to_one():
    expected = {"logits": normal(2, 100, 20), "boxes": normal(2, 100, 4, seed=1)}
    order = np.random.default_rng(1).permutation(100)

    def verdicts(actual):
        orders = along_axis_1(expected, expected)
        return [result.passed for result in compare(actual, expected, 1e-3, orders)]

    shuffled = {name: array[:, order] for name, array in expected.items()}
    assert verdicts(shuffled) == [True, True]
    assert not compare(shuffled, expected, 1e-3)[0].passed
    assert not all(verdicts({**shuffled, "boxes": expected["boxes"]}))
    assert verdicts({name: array[:, order // 2] for name, array in expected.items()}) == [False] * 2


@pytest.mark.parametrize(
    ("rows", "passes"),
    [(np.s_[190:], True), (np.s_[180:185], True), (np.s_[189:], False), (179, False), (0, False)],
)
def test_only_a_few_rows_at_the_edge_may_lack_a_partner(rows, passes):
    want = table()
    got = changed(want, np.s_[2, rows], table(seed=1)[2, rows])
    result = only(got, want, FP16, top_k())
    assert result.passed == passes and (passes or "image 2" in result.detail)


@pytest.mark.parametrize(
    ("index", "value", "place"),
    [
        (np.s_[..., 4], 0, "column 4"),
        (np.s_[3, 0, 5], lambda x: x + 1, "image 3, row 0, column 5"),
        (np.s_[1, 2, 4], lambda x: 0.9 * x, "image 1, row 2, column 4"),
        (np.s_[1, 100, :2], lambda x: x + 400, "image 1, row 100"),
        (np.s_[0, 199, 0], np.inf, "image 0 has infinite"),
    ],
)
def test_wrong_detections_are_located(index, value, place):
    want = table()
    assert only(want.astype(np.float16), want, FP16, top_k()).passed
    result = only(changed(want, index, value), want, FP16, top_k())
    assert not result.passed and place in result.detail


def test_a_tied_class_of_a_poor_row_is_only_counted():
    want = table()
    assert only(changed(want, np.s_[:, 90:92, 5], 7), want, FP16, top_k()).passed
    assert not only(changed(want, np.s_[:, 90:110, 5], 7), want, FP16, top_k()).passed


def test_an_invented_best_row_does_not_pass_as_the_edge():
    want = table()
    got = np.concatenate([table(seed=1)[:, :1], want[:, :-1]], 1)
    assert "row 0 that the reference lacks" in only(got, want, FP16, top_k()).detail


def test_the_number_of_rows_may_depend_on_values():
    rows, order = table(1, 41), top_k(1, 30, 4, ragged=True)
    want = rows[:, :40]
    for got in (rows, rows[:, :38], np.delete(want, 20, 1)):
        assert only(got, want, FP16, order).passed
    for got in (rows[:, 1:], rows[:, :30], rows[:, :0]):
        assert not only(got, want, FP16, order).passed
    assert not only(rows, want, FP16, top_k(1)).passed
    assert not only(rows, rows[:, :0], FP16, top_k(1, 0, 1, ragged=True)).passed


def test_a_table_of_pairs_is_reordered_on_both_axes():
    want = {"boxes": normal(1, 30, 4), "pairs": normal(1, 30, 30, seed=1)}
    order = [Order({"boxes": [1], "pairs": [1, 2]}, {"boxes": [], "pairs": []}, [0], [0])]
    mix = np.random.default_rng(0).permutation(30)
    half = {name: array[:, mix] for name, array in want.items()}
    whole = {**half, "pairs": half["pairs"][..., mix]}
    assert [r.passed for r in compare(whole, want, FP16, order)] == [True, True]
    assert [r.passed for r in compare(half, want, FP16, order)] == [True, False]


def test_a_long_sort_is_matched_in_blocks():
    want = np.stack([np.sort(normal(6000)), np.arange(6000)], 1)
    got = want.reshape(-1, 3, 2)[:, ::-1].reshape(-1, 2)
    order = [Order({"y": [0]}, {"y": []}, [0], [0])]
    assert only(got, want, 1e-4, order).passed and not only(got, want, 1e-4).passed


def test_an_order_that_does_not_fit_is_refused():
    with pytest.raises(InputError, match="does not fit"):
        only(table(), table(), FP16, top_k(images=3))


def test_a_channel_under_the_floor_may_not_vanish():
    want = changed(normal(1, 32, 16, 16), np.s_[:, 3], lambda x: 1e-3 * x)
    assert only(want + 1e-3 * normal(*want.shape, seed=1), want, FP16).passed
    result = only(changed(want, np.s_[:, 3], 0), want, FP16)
    assert not result.passed and "3 of axis 1 has vanished" in result.detail


def test_indices_alone_keep_their_order():
    want, order = np.argsort(normal(1, 300)), top_k(1, 0, 0)
    assert only(want.reshape(1, -1, 3)[..., ::-1].reshape(1, -1), want, FP16, order).passed
    assert "another order" in only(want[:, ::-1], want, FP16, order).detail


def test_a_faint_line_of_a_map_may_not_vanish():
    want = changed(normal(1, 1, 80, 96), np.s_[:, :, 7], lambda x: 0.04 * x)
    assert only(want + 1e-2 * normal(*want.shape, seed=1), want, FP16).passed
    result = only(changed(want, np.s_[:, :, 7], 0), want, FP16)
    assert not result.passed and "7 of axis 2 has vanished" in result.detail
    fainter = changed(want, np.s_[:, :, 7], 0.01)  # as FP16 may push below a ReLU's threshold
    assert only(changed(fainter, np.s_[:, :, 7], 0), fainter, FP16).passed
