import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from mucosa.metrics.bootstrap import estimate_intervals, estimate_paired_differences, run_bootstrap
from mucosa.metrics.weighted import weighted_mean


def test_estimate_intervals_covers_the_truth_over_patients_but_not_over_frames():
    rng = np.random.default_rng(0)
    truth = expit(1.5 + 1.2 * rng.normal(size=10**6)).mean()
    covered = np.zeros(2)
    for _ in range(150):
        patients = np.arange(30).repeat(rng.integers(3, 20, 30))
        is_correct = rng.random(len(patients)) < expit(1.5 + 1.2 * rng.normal(size=30))[patients]
        for index, groups in enumerate((patients, np.arange(len(patients)))):
            estimate = estimate_intervals({"accuracy": weighted_mean(is_correct)}, groups)["accuracy"]
            covered[index] += (estimate["low"] <= truth <= estimate["high"]) / 150
    assert 0.91 <= covered[0] <= 0.99
    assert covered[1] < 0.88


def test_estimate_intervals_gives_a_perfect_score_the_clopper_pearson_bound():
    estimate = estimate_intervals({"accuracy": weighted_mean(np.ones(20))}, np.arange(20))["accuracy"]
    assert (estimate["low"], estimate["high"]) == pytest.approx(binomtest(20, 20).proportion_ci())
    specificity = estimate_intervals({"specificity": weighted_mean(np.ones(20), np.arange(20) < 3)}, np.arange(20))[
        "specificity"
    ]
    assert specificity["low"] == pytest.approx(binomtest(3, 3).proportion_ci().low)


def test_estimate_intervals_is_not_certain_of_two_groups_with_equal_scores():
    estimate = estimate_intervals({"mean": weighted_mean(np.array([0.8, 0.8]))}, np.arange(2))["mean"]
    assert estimate["low"] < 0.2 and estimate["high"] > 0.95


def test_estimate_intervals_needs_two_groups_for_an_interval_and_one_frame_for_a_value():
    estimate = estimate_intervals(
        {"some": weighted_mean(np.array([0, 1])), "none": weighted_mean(np.array([0, 1]), False)}, np.zeros(2)
    )
    assert estimate == {"some": {"value": 0.5, "low": None, "high": None}, "none": None}


def estimate_differences(a, b, groups):
    """Return B minus A for each row of `a` and `b`, which hold one value per frame."""
    results = (
        run_bootstrap({str(row): weighted_mean(values) for row, values in enumerate(side)}, groups, paired=True)
        for side in (a, b)
    )
    return list(estimate_paired_differences(*results).values())


@pytest.mark.parametrize("group_count", [2, 5, 6, 8, 15])
def test_estimate_paired_differences_covers_the_truth_or_gives_no_interval(group_count):
    rng = np.random.default_rng(group_count)
    groups = np.arange(group_count).repeat(rng.integers(3, 40, group_count))
    # A and B have the same distribution, and each has an effect per group.
    a, b = rng.random((2, 400, len(groups))) < expit(rng.normal(1, 1, (2, 400, group_count)))[..., groups]
    estimates = estimate_differences(a, b, groups)
    if group_count < 6:
        assert {estimate["low"] for estimate in estimates} == {None}
    else:
        assert 0.94 <= np.mean([estimate["low"] <= 0 <= estimate["high"] for estimate in estimates]) < 0.995


@pytest.mark.parametrize("improved_count", [3, 4, 8])
def test_estimate_paired_differences_agrees_with_the_exact_sign_test(improved_count):
    (estimate,) = estimate_differences([np.zeros(100)], [np.arange(100) < improved_count], np.arange(100))
    assert (estimate["low"] > 0) == (binomtest(improved_count, improved_count).pvalue < 0.05)


def test_estimate_intervals_covers_the_truth_with_three_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(3).repeat(20)
    samples = rng.random((400, 60)) < expit(rng.normal(0, 1, (400, 3)))[:, groups]
    estimates = estimate_intervals({str(row): weighted_mean(values) for row, values in enumerate(samples)}, groups)
    assert np.mean([estimate["low"] <= 0.5 <= estimate["high"] for estimate in estimates.values()]) > 0.9
