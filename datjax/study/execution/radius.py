"""How far the training domains lie apart, which gives a δ's radius its unit."""

from collections.abc import Sequence

import numpy as np

MOST_ROWS = 2000  # of one domain
CHANCE = 3  # deviations by which the distance must exceed what sampling alone would give


def domain_distance(x: np.ndarray, y: np.ndarray, rows: Sequence[np.ndarray]) -> float:
    """Return the root mean square distance of the domains' means of `x` from their centre.

    Rows are compared at equal targets, since another mix of classes is no shift that δ should
    imitate. What chance explains is taken off, so domains that are alike give 0.
    """
    rows = [own[:MOST_ROWS] for own in rows if len(own) > 1]
    if len(rows) < 2:
        return 0.0
    chosen, sizes = np.concatenate(rows), np.array([len(own) for own in rows])
    x, y = x[chosen].astype(np.float64), y[chosen]
    targets = y[:, None] == np.unique(y) if y.ndim == 1 else y
    starts = np.cumsum(sizes) - sizes

    def domain_means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, dtype=np.float64) / sizes[:, None]

    def within_domains(values: np.ndarray) -> np.ndarray:
        return values - np.repeat(domain_means(values), sizes, axis=0)

    slopes = np.linalg.lstsq(within_domains(targets), within_domains(x), rcond=1e-8)[0]
    at_equal_targets = x - targets @ slopes
    offsets, rest = domain_means(at_equal_targets), within_domains(at_equal_targets)
    observed = offsets.var(axis=0).sum()

    # Under chance alone, an offset has the covariance of the rest over its domain's size.
    sample = rest[:: 1 + len(rest) // MOST_ROWS]
    covariance = (sample.T @ sample if x.shape[1] < len(sample) else sample @ sample.T) / len(
        sample
    )
    expected = rest.var(axis=0).sum() * np.mean(1 / sizes) * (1 - 1 / len(rows))
    deviation = np.linalg.norm(covariance) * np.sqrt(2 * np.sum(1 / sizes**2)) / len(rows)
    return float(np.sqrt(observed - expected)) if observed > expected + CHANCE * deviation else 0.0
