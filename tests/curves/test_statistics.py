"""Intervals over chunks, against brute-force resampling and known truths."""

import numpy as np
import pytest

from igl.curves import LossBudget
from igl.curves.statistics import compute_mean_interval, summarize_losses


def test_interval_is_the_studentised_bootstrap():
    rng = np.random.RandomState(1)
    values = rng.lognormal(0, 0.6, 20)
    draws = rng.choice(values, (40000, 20))
    pivots = (draws.mean(1) - values.mean()) / draws.std(1)
    expected = values.mean() - values.std() * np.quantile(pivots, [0.975, 0.025])
    assert np.concatenate(compute_mean_interval(values[None])) == pytest.approx(expected, rel=0.02)
    assert np.isnan(compute_mean_interval(values[None, :2])).all()
    assert np.array_equal(compute_mean_interval(np.ones((1, 9))), [[1], [1]])


@pytest.mark.parametrize("chunk_count", [4, 5, 8])
def test_interval_of_few_chunks_is_bounded_and_covers(chunk_count):
    values = np.random.RandomState(0).normal(0.2, 0.1, (4000, chunk_count))
    values[0, :2] = 0.1, 0.1001  # resamples of these two have almost no variance
    low, high = compute_mean_interval(values)
    assert (high - low).max() < 2 and 0.90 <= ((low <= 0.2) & (high >= 0.2)).mean() <= 0.98


def test_only_the_full_width_is_allowed_a_rounding_error():
    columns = summarize_losses([[100.0002]] * 2, [[100.0]] * 2, [[2e-4]] * 2, [[100]] * 2)
    columns |= {"k": np.array([63, 64]), "width": 64}
    for budget in (LossBudget(1.0), LossBudget(1e-9, is_kl=True)):
        assert budget.is_met(columns).tolist() == [False, True]


def test_unequal_examples_are_weighted_by_tokens():
    rng = np.random.RandomState(0)
    counts = rng.randint(5, 200, (2000, 30))
    excess = counts * rng.normal(0.1, 0.5 / np.sqrt(counts))
    columns = summarize_losses(3 * counts + excess, 3 * counts, abs(excess), counts)
    assert columns["ratio"] == pytest.approx(np.exp(excess.sum(1) / counts.sum(1)))
    assert columns["kl"] == pytest.approx(abs(excess).sum(1) / counts.sum(1))
    assert (
        0.93
        <= ((columns["ratio_low"] <= np.exp(0.1)) & (np.exp(0.1) <= columns["ratio_high"])).mean()
        <= 0.97
    )
