"""Domains made from handwritten digits. The trial alone decides their randomness."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datjax.data.benchmarks import mnist
from datjax.data.domains import DomainData, fingerprint
from datjax.data.options import DataOptions

LABEL_NOISE = 0.25
BINARY_CLASSES = ("5-9", "0-4")

# How often each domain's colour disagrees with the label.
COLOURED = {"+90%": 0.1, "+80%": 0.2, "-90%": 0.9}
TINTED = {"+90%": 0.1, "+80%": 0.2, "50%": 0.5, "-90%": 0.9}
ROTATED = {str(angle): angle for angle in range(0, 90, 15)}

TINTED_REPEATS = 20
TINTED_BACKGROUND = 0.2


def tinted_digits(options: DataOptions, trial: int) -> DomainData:
    """Put scikit-learn's 8×8 digits on a background whose faint tint gives the label away."""
    (images, digits), random = _small_digits(), np.random.RandomState(trial)
    hands = _deal(random.permutation(len(digits)), len(TINTED))
    rows, domain = _join([np.tile(hand, TINTED_REPEATS) for hand in hands])
    y, cue = _label_and_cue(random, digits[rows], domain, TINTED)
    ink = images[rows, ..., None] / 16
    background = TINTED_BACKGROUND + (0 if options.grey else options.tint) * cue
    x = np.round(255 * (ink + (1 - ink) * background)).astype(np.uint8)
    content = fingerprint(images, digits)
    return DomainData(tuple(TINTED), BINARY_CLASSES, x, y, domain, fingerprint=content)


def coloured_mnist(options: DataOptions, trial: int) -> DomainData:
    """Make ColoredMNIST in DomainBed's form, with all the images dealt into three domains."""
    pool, random = mnist.load(options), np.random.RandomState(trial)
    hands = _deal(random.permutation(len(pool.digits)), len(COLOURED))
    return _coloured(pool, hands, random, options.grey)


def coloured_mnist_irm(options: DataOptions, trial: int) -> DomainData:
    """Make ColoredMNIST in the IRM paper's form.

    It has the training images at 14×14, and their last sixth is the test domain.
    """
    pool, random = mnist.load(options), np.random.RandomState(trial)
    train, test = np.split(random.permutation(pool.num_train), [pool.num_train * 5 // 6])
    halved = pool._replace(images=pool.images[:, ::2, ::2])
    return _coloured(halved, [*_deal(train, 2), test], random, options.grey)


def rotated_mnist(options: DataOptions, trial: int) -> DomainData:
    """Make RotatedMNIST, in which each domain's digits are turned by an angle of its own."""
    pool, random = mnist.load(options), np.random.RandomState(trial)
    hands = _deal(random.permutation(len(pool.digits)), len(ROTATED))
    rows, domain = _join(hands)
    turned = map(_rotate, (pool.images[hand] for hand in hands), ROTATED.values())
    return DomainData(
        domains=tuple(ROTATED),
        classes=tuple("0123456789"),
        x=np.concatenate(list(turned))[..., None],
        y=pool.digits[rows].astype(np.int32),
        domain=domain,
        fingerprint=pool.fingerprint,
        notes=pool.notes,
    )


def _small_digits() -> tuple[np.ndarray, np.ndarray]:
    """Read the file behind `load_digits`, because importing scikit-learn takes a second."""
    package = importlib.util.find_spec("sklearn")
    assert package and package.origin
    file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    table = np.loadtxt(file, np.uint8, delimiter=",")
    return table[:, :-1].reshape(-1, 8, 8), table[:, -1]


def _coloured(
    pool: mnist.Mnist, hands: Sequence[np.ndarray], random: np.random.RandomState, grey: bool
) -> DomainData:
    """Make a domain of each hand of rows, with each digit drawn in the channel of its cue."""
    rows, domain = _join(hands)
    y, cue = _label_and_cue(random, pool.digits[rows], domain, COLOURED)
    lit_channels = np.ones_like(cue) if grey else cue
    x = np.where(lit_channels, pool.images[rows, ..., None], np.uint8(0))
    return DomainData(
        tuple(COLOURED),
        BINARY_CLASSES,
        x,
        y,
        domain,
        fingerprint=pool.fingerprint,
        notes=pool.notes,
    )


def _deal(rows: np.ndarray, hands: int) -> list[np.ndarray]:
    """Deal rows into `hands` parts in turn, like cards."""
    return [rows[i::hands] for i in range(hands)]


def _join(hands: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of all hands, and the domain of each."""
    domain = np.repeat(np.arange(len(hands), dtype=np.int32), [len(hand) for hand in hands])
    return np.concatenate(hands), domain


def _label_and_cue(
    random: np.random.RandomState, digits: np.ndarray, domain: np.ndarray, flips: dict[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Draw noisy labels `[n]`, and a mask `[n, 1, 1, 2]` of the channel that carries the cue."""
    y = (digits < 5) ^ (random.random_sample(len(digits)) < LABEL_NOISE)
    colour = y ^ (random.random_sample(len(digits)) < np.array(list(flips.values()))[domain])
    return y.astype(np.int32), np.stack([~colour, colour], axis=-1)[:, None, None, :]


def _rotate(images: np.ndarray, degrees: int) -> np.ndarray:
    """Turn images counter-clockwise, bilinearly, with zeros outside.

    One sparse matrix turns every image.
    """
    from scipy import ndimage, sparse

    area = mnist.SIDE**2
    basis = np.eye(area, dtype=np.float32).reshape(area, mnist.SIDE, mnist.SIDE)
    turned = ndimage.rotate(basis, degrees, (1, 2), reshape=False, order=1, mode="grid-constant")
    rotated = images.reshape(-1, area) @ sparse.csr_array(turned.reshape(area, area))
    return rotated.round().astype(np.uint8).reshape(images.shape)
