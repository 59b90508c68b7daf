"""How often the 95 % intervals of an accuracy, and of a paired difference, cover the true value."""

import numpy as np
from scipy.special import expit

from mucosa.metrics.bootstrap import estimate_paired_differences, run_bootstrap
from mucosa.metrics.weighted import weighted_mean

DESIGN_COUNT, TRIALS_PER_DESIGN = 20, 100


def sample_accuracies(rng, shape):
    """Return the accuracy of A and of B for each patient. B is better on average, but not for every patient."""
    logits = rng.normal(1.5, 1, shape)
    return expit(logits), expit(logits + rng.normal(0.4, 0.8, shape))


def simulate_estimates(rng, group_count):
    """Return the estimates of A and of B minus A in many trials, on patients with 3 to 59 frames."""
    groups = np.arange(group_count).repeat(rng.integers(3, 60, group_count))
    results = []
    for accuracies in sample_accuracies(rng, (TRIALS_PER_DESIGN, group_count)):
        trials = rng.random((TRIALS_PER_DESIGN, len(groups))) < accuracies[:, groups]
        metrics = {str(trial): weighted_mean(is_correct) for trial, is_correct in enumerate(trials)}
        results.append(run_bootstrap(metrics, groups, paired=True))
    return results[0].to_estimates().values(), estimate_paired_differences(*results).values()


def format_coverage(estimates, true_value):
    covers = [
        estimate["low"] <= true_value <= estimate["high"] for estimate in estimates if estimate["low"] is not None
    ]
    return f"{np.mean(covers):.1%}" if covers else "no interval"


def main():
    rng = np.random.default_rng(0)
    a, b = (accuracies.mean() for accuracies in sample_accuracies(rng, 10**6))
    for group_count in [*range(2, 16), 30]:
        designs = [simulate_estimates(rng, group_count) for _ in range(DESIGN_COUNT)]
        scores = [estimate for estimates, _ in designs for estimate in estimates]
        differences = [estimate for _, estimates in designs for estimate in estimates]
        print(
            f"{group_count} groups: score {format_coverage(scores, a)}, "
            f"difference {format_coverage(differences, b - a)}"
        )


if __name__ == "__main__":
    main()
