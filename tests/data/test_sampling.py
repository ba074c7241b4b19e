import numpy as np

from datjax.data.sampling import make_sampler

Y = np.array([0] * 9 + [2] + [0, 1] * 5)
ROWS = [np.arange(10), np.arange(10, 20)]


def test_each_domain_draws_its_own_rows_evenly():
    batches = make_sampler(ROWS, 100, seed=0).batches(range(100))
    assert batches.shape == (100, 100, 2)
    assert batches[..., 0].max() < 10 <= batches[..., 1].min()
    np.testing.assert_allclose(np.bincount(batches.ravel()), 1000, rtol=0.1)


def test_balancing_makes_the_classes_of_a_domain_equally_likely():
    batches = make_sampler(ROWS, 100, seed=0, balanced_by=Y).batches(range(100))
    np.testing.assert_allclose(np.bincount(Y[batches[..., 0]].ravel()), [5000, 0, 5000], rtol=0.04)


def test_a_batch_depends_only_on_the_seed_and_its_number():
    sampler, other = (make_sampler(ROWS, 8, seed) for seed in (0, 1))
    np.testing.assert_array_equal(sampler.batches([5])[0], sampler.batches(range(9))[5])
    assert (sampler.batches([5]) != other.batches([5])).any()
    assert (sampler.batches([5]) != sampler.batches([5], stream=1)).any()
