import numpy as np
import pytest

from datjax.data.domains import DomainData
from datjax.data.splits import split_domains
from datjax.errors import UserError


def rows_of(domain, groups=None):
    domain, groups = np.int32(domain), None if groups is None else np.int32(groups)
    names = tuple("abcdef"[: domain.max() + 1])
    return DomainData(names, ("0", "1"), domain[:, None], 0 * domain, domain, groups=groups)


@pytest.mark.parametrize("groups", [None, range(20)])
def test_the_split_is_domainbeds(groups):
    split = split_domains(rows_of([0, 1] * 10, groups), 0.2, np.int64(0))[0]
    assert (split.out_rows // 2).tolist() == [2, 3]
    assert (split.in_rows // 2).tolist() == [8, 1, 4, 5, 0, 9, 6, 7]


def test_a_small_domain_has_rows_on_both_sides_and_a_lone_row_trains():
    data = rows_of([0, 0, 1])
    assert list(map(len, split_domains(data, 0.1, 0)[0])) == [1, 1]
    assert list(map(len, split_domains(data, 0, 0)[1])) == [1, 0]
    assert list(map(len, split_domains(data, 0.2, 0)[1])) == [1, 0]
    with pytest.raises(UserError, match="holdout"):
        split_domains(data, 1, 0)


@pytest.mark.parametrize("trial", range(10))
def test_no_group_is_on_both_sides_even_across_domains(trial):
    random = np.random.default_rng(trial)
    domain = random.integers(4, size=800)
    groups = np.where(np.arange(800) < 200, 0, 50 * domain) + random.integers(50, size=800)
    splits = [split_domains(rows_of(domain, groups), 0.2, trial)[i] for i in range(4)]
    in_rows, out_rows = map(np.concatenate, zip(*splits, strict=True))
    assert sorted([*in_rows, *out_rows]) == list(range(800))
    assert not set(groups[in_rows]) & set(groups[out_rows])
    for i, split in enumerate(splits):
        assert 0.15 < len(split.out_rows) / (domain == i).sum() < 0.35


@pytest.mark.parametrize("trial", range(10))
def test_few_groups_are_split_where_that_is_possible(trial):
    data = rows_of([0] * 6 + [1] * 21, [0, 1, 2, 3, 4, 5] + [0] + [1] * 20)
    for domain in range(2):
        assert all(map(len, split_domains(data, 0.2, trial)[domain]))


def test_a_domain_of_one_group_cannot_be_split():
    with pytest.raises(UserError, match="it has 1 group"):
        split_domains(rows_of([0, 0, 0], [4, 4, 4]), 0.2, 0)[0]
