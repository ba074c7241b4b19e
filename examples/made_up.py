"""The made-up data of the examples: three domains to train on, and a fourth to test on."""

import numpy as np

DELTA_SHAPE = (3, 8)  # [domain, feature]
BACKGROUNDS = np.random.default_rng(0).normal(size=(4, 1, 8)) * (np.arange(8) > 0)


def sample(seed, domains=(0, 1, 2), examples=64):
    """Return x and y. The first feature carries the label, and the others the domain."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=(len(domains), examples))
    x = BACKGROUNDS[list(domains)] + rng.normal(size=(*y.shape, 8))
    x[..., 0] += 4 * y - 2
    return x.astype(np.float32), y


def log(step, metrics):
    if step % 50 == 0:
        print(f"step {step:3}  DAT loss {np.mean(metrics['loss']):.3f}")


def score(predict):
    """Print the accuracy, in the fourth domain, of a function from rows to logits."""
    (x,), (y,) = sample(seed=10_000, domains=[3], examples=1000)
    print(f"accuracy in an unseen domain {(predict(x).argmax(axis=1) == y).mean():.1%}")
