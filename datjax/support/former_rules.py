"""Rules that earlier releases followed, each under a name.

A study keeps the rules that it began with, or one cell of its report would hold two experiments.
The data's fingerprint could not reveal that, since it sees neither offsets nor decoded pixels.
"""

import enum
from collections.abc import Iterable


class Former(enum.StrEnum):
    """A rule that new studies do not follow."""

    # How files become values. A model keeps these too.
    DATES_AS_CATEGORIES = "dates-as-categories"
    NO_OFFSET = "no-offset"  # large numbers lose the digits that float32 cannot hold
    PLAIN_WORKBOOKS = "plain-workbooks"  # merged cells are empty, and a hidden sheet may be read
    PLAIN_NAMES = "plain-names"  # folders' names, and a format's own categories, get no care
    PLAIN_IMAGES = "plain-images"  # only the usual formats, without most that a file declares
    LOSSY_IMAGES = "lossy-images"  # any drawing lies on white, and some 16-bit TIFFs keep 8 bits
    TRIMMED_SOUND = "trimmed-sound"  # at 16 kHz at most, without its loudness and its quiet ends
    GUESSED_CELLS = "guessed-cells"  # of cells and folders' names, fewer doubts are settled or stop

    # What of a test domain reaches training
    LEARNS_FROM_ALL = "learns-from-all-domains"  # ranges, rates, lengths, names, sizes and copies
    GROUPS_CROSS = "groups-cross"  # a domain that is held out alone shares its groups with training
    FINAL_TRAINS_ON_TEST = "final-trains-on-test"  # on the official test rows of --split

    # A pretrained network's files give only its size, statistics, pooling and limit of tokens. An
    # image is not rounded up to whole patches, and columns of text do not share the tokens.
    PLAIN_PRETRAINED = "plain-pretrained"
    PLAIN_TABLES = "plain-tables"  # clipped numbers, an input for every category, and an MLP

    # How a study is run
    PRECISION_BY_DEVICE = "precision-by-device"  # auto is bfloat16 on any accelerator, never stored
    WHOLE_RANGES = "whole-ranges"  # a static setting is drawn from its whole range
    PLUGINS_ALONE = "plugins-alone"  # a plug-in's name does not depend on its neighbours


FormerRules = tuple[Former, ...]

OF_READING = (
    Former.DATES_AS_CATEGORIES,
    Former.NO_OFFSET,
    Former.PLAIN_WORKBOOKS,
    Former.PLAIN_NAMES,
    Former.PLAIN_IMAGES,
    Former.LOSSY_IMAGES,
    Former.TRIMMED_SOUND,
    Former.GUESSED_CELLS,
)
# With these, the same settings give the same model. The others are leaks, or ways to run a study.
OF_THE_MODEL = (*OF_READING, Former.PLAIN_PRETRAINED, Former.PLAIN_TABLES)


def in_order(rules: Iterable[str]) -> FormerRules:
    """Return each of `rules` once, in the order in which they are stored and compared."""
    named = set(rules)
    return tuple(rule for rule in Former if rule in named)


def of_reading(rules: Iterable[str]) -> FormerRules:
    """Return those of `rules` that decide what a file means."""
    return in_order(rule for rule in rules if rule in OF_READING)
