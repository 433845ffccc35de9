"""The evaluation loop and its search, on synthetic curves whose answer is known."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from igl.curves import ChunkLosses, CurveRequest, LossBudget, LossCurve, evaluate_curve
from igl.curves.answers import compute_answers
from igl.curves.search import get_subset_size

TOLERANCES = [1.05, 1.1, 1.2]
DIFFICULTY = np.random.RandomState(0).lognormal(0, 0.3, 20)


def create_losses(loss, count=None, difficulty=DIFFICULTY):
    nll = list(100 * (3 + loss * difficulty[:count] / difficulty.mean()))
    return ChunkLosses(nll, [300.0] * len(nll), [0.0] * len(nll), [100] * len(nll))


def run_search(get_loss, width=768, step=8, known_ks=(), min_k=1):
    """The evaluated k, and the cost in full evaluations."""
    curve = LossCurve(
        width, min_k, get_subset_size([100] * 20), {k: create_losses(get_loss(k)) for k in known_ks}
    )
    calls = []

    def evaluate(k, count):
        assert (k, count) not in calls and min_k <= k <= width and k not in known_ks
        calls.append((k, count))
        return create_losses(get_loss(k), count)

    evaluate_curve(CurveRequest(step=step, tolerances=TOLERANCES), evaluate, curve=curve)
    return sorted(curve.points), sum((count or 20) / 20 for _, count in calls)


def find_answer(get_loss, ks, tolerance):
    return next((k for k in ks if get_loss(k) <= math.log(tolerance)), None)


@pytest.mark.parametrize("scale", [30, 60, 100, 150, 250])
def test_smooth_curve_costs_at_most_twelve_evaluations(scale):
    def get_loss(k):
        return 4 * math.exp(-k / scale) * (1 - k / 768)

    ks, cost = run_search(get_loss)
    assert cost <= 12
    for tolerance in TOLERANCES:
        assert find_answer(get_loss, ks, tolerance) == find_answer(get_loss, range(8, 769, 8), tolerance)


@pytest.mark.parametrize("edge", [5, 100, 2000, 4090])
def test_discontinuity_costs_about_a_bisection(edge):
    ks, cost = run_search(lambda k: 5.0 if k < edge else 0.0, width=4096)
    assert math.ceil(edge / 8) * 8 in ks and cost <= 40


def test_zero_is_evaluated_only_where_the_first_step_may_pass():
    assert (
        0 in run_search(lambda k: 0.0, min_k=0)[0] and 0 not in run_search(lambda k: 4 / (k + 1), min_k=0)[0]
    )


def test_earlier_grid_is_reused():
    assert run_search(lambda k: 4 * math.exp(-k / 100), known_ks=range(32, 769, 32))[1] <= 8


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    losses=st.lists(st.floats(-0.05, 0.5), min_size=2, max_size=70),
    step=st.integers(1, 12),
    known_ks=st.sets(st.integers(1, 70), max_size=3),
    min_k=st.integers(0, 1),
)
def test_answer_passes_and_step_below_fails_on_any_curve(losses, step, known_ks, min_k):
    width = len(losses) - 1
    ks, _ = run_search(losses.__getitem__, width, step, [k for k in known_ks if k <= width], min_k)
    for tolerance in TOLERANCES:
        if (k := find_answer(losses.__getitem__, ks, tolerance)) is None:
            assert width in ks
        else:
            assert (below := (k - 1) // step * step) < min_k or below in ks


def test_on_point_follows_each_evaluation_and_a_satisfied_request_evaluates_nothing():
    curve, request, reported = LossCurve(64), CurveRequest([8, 16]), []
    evaluate_curve(
        request, lambda k, _: create_losses(1 / k), lambda *point: reported.append(point), curve=curve
    )
    assert reported == [((k, True), create_losses(1 / k)) for k in (8, 16)]
    assert evaluate_curve(request, lambda *_: pytest.fail("evaluated again"), curve=curve) is curve


@pytest.mark.parametrize("chunk_count", [4, 5, 8])
def test_finished_search_closes_both_ends_of_each_interval(chunk_count):
    for seed in range(60):
        difficulty = np.random.RandomState(seed).lognormal(0, 0.8, chunk_count)

        def evaluate(k, count, difficulty=difficulty):
            return create_losses(3 * math.exp(-k / 30) * (1 - k / 128), count, difficulty)

        request = CurveRequest(step=8, tolerances=TOLERANCES)
        columns = evaluate_curve(request, evaluate, curve=LossCurve(128)).summarize()
        for tolerance in TOLERANCES:
            answer = compute_answers(columns, np.array([0]), LossBudget(tolerance), np.array([8.0]))
            assert answer["required_low"] <= answer["required"] <= answer["required_high"]
