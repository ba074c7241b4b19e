"""One preprocessing of numbers and categories, for frames and arrays alike."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from datjax import UserError
from datjax.data.scaling import absurd_targets, are_odd, damped, fit_scale, undamped
from tests.plans import jobs_of_call
from tests.sources import fitted_preprocessing, load_data

pytestmark = pytest.mark.table_model
SITES = np.arange(3000) % 3
COIN = np.random.default_rng(1).integers(2, size=3000)


def final_run(x, y=COIN, domains=SITES, **options):
    jobs = jobs_of_call(data=(x, y, domains), algorithm="erm", test_domain="none", **options)
    return jobs.run_data(jobs.spec.runs[0])


def inputs(form, x):
    named = pd.DataFrame(form.apply(form.convert(x), np), columns=form.input_names)
    return named.drop(columns="unused", errors="ignore")


@pytest.mark.parametrize("code", [999_999, -9999])
@pytest.mark.parametrize("count", [1, 300])
def test_a_code_for_unknown_leaves_the_scale_alone(code, count):
    values = np.random.default_rng(0).normal(50, 10, 3000)
    values[:count] = code
    scale = fit_scale(values)
    assert (scale.mean, scale.std) == pytest.approx((50, 10), abs=0.6)
    assert scale.low < values[count:].min() < values[count:].max() < scale.high < 200


def test_a_long_tail_and_a_second_population_are_not_odd():
    random = np.random.default_rng(0)
    assert not are_odd(random.lognormal(0, 1.5, 20_000), 10, 0.2).any()
    firms = np.concatenate([random.uniform(0, 100, 950), random.uniform(5e4, 1e5, 50)])
    assert not are_odd(firms, 10, 0.2).any()
    assert not are_odd(np.repeat([0.0, 1.0], [995, 5]), 10, 0.2).any()
    rare_shop = np.concatenate([random.normal(100, 2, 995), random.normal(300, 2, 5)])
    assert not absurd_targets(rare_shop[:, None]).any()


def test_damping_keeps_the_order_and_can_be_undone():
    scores = np.array([-1e6, -5, -2, 0, 3, 4, 4.5, 1e6])
    expected = [-2 - np.log(1e6 - 1), -2 - np.log(4), -2, 0, 3, 4, 4 + np.log(1.5)]
    assert damped(scores, -2, 4, np)[:-1] == pytest.approx(expected)
    assert undamped(damped(scores, -2, 4, np), -2, 4) == pytest.approx(scores)


def test_frames_and_arrays_get_the_same_inputs_and_no_two_values_become_one():
    random = np.random.default_rng(0)
    x = np.stack([random.lognormal(3, 1, 3000), random.normal(size=3000)], axis=1).round(3)
    x[5, 1] = 999_999
    new = np.stack([np.geomspace(1, 1e7, 50), np.linspace(-50, 50, 50)], axis=1).round(3)
    of_frame = final_run(pd.DataFrame(x, columns=["a", "b"])).preprocessing
    from_frame = inputs(of_frame, pd.DataFrame(new, columns=["a", "b"])).to_numpy()
    assert from_frame == pytest.approx(inputs(final_run(x).preprocessing, new).to_numpy(), abs=1e-5)
    assert (np.diff(from_frame, axis=0) > 0).all()
    in_range = new[:, 0] < 300
    assert np.corrcoef(new[in_range, 0], from_frame[in_range, 0])[0, 1] == pytest.approx(1)


def test_a_column_that_never_varied_stays_zero_and_nothing_overflows():
    x = pd.DataFrame({"dose": 5.0, "tiny": np.random.default_rng(0).normal(0, 1e-12, 3000)})
    new = pd.DataFrame({"dose": [500.0], "tiny": [1e30]})
    with np.errstate(over="ignore"):
        ((dose, tiny),) = inputs(final_run(x).preprocessing, new).to_numpy()
    assert dose == 0 and 10 < tiny < 200


def test_gaps_are_flagged_unless_they_mark_a_site():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(3000, 3)), columns=["whole", "by case", "by site"])
    x.loc[random.random(3000) < 0.2, "by case"] = np.nan
    x.loc[SITES == 1, "by site"] = np.nan
    flags = inputs(final_run(x).preprocessing, x).filter(like="missing")
    assert list(flags) == ["by case is missing"]
    assert (flags.iloc[:, 0] == x["by case"].isna()).all()
    unflagged = final_run(x, set={"missing_flags": False}).preprocessing
    assert inputs(unflagged, x).shape[1] == 3


@pytest.mark.filterwarnings("ignore:The model does not know")
def test_an_unknown_category_is_the_average_one():
    x = pd.DataFrame({"shop": np.random.default_rng(0).choice(["a", "b"], 3000, p=[0.8, 0.2])})
    got = inputs(final_run(x).preprocessing, pd.DataFrame({"shop": ["b", "new", None]}))
    assert got.to_numpy() == pytest.approx(np.array([[0, 1], [0.8, 0.2], [0.8, 0.2]]), abs=0.02)


def test_many_levels_take_few_inputs_and_a_row_never_sees_its_own_label():
    codes = np.random.default_rng(0).integers(1200, size=3000)
    x = pd.DataFrame({"place": [f"p{code}" for code in codes]})

    def correlation(y):
        run = final_run(x, y)
        form, rows = run.preprocessing, np.sort(np.concatenate(run.training_rows))
        assert form.input_shape == (64,)
        effect = form.for_training(run.data, rows)[:, form.input_names.index("effect 1 of place")]
        return abs(np.corrcoef(effect[rows], run.data.y[rows])[0, 1])

    assert correlation(codes % 2) > 0.7
    assert correlation(COIN) < 0.08  # with a row's own label in it, this is 0.6


def test_the_memory_of_the_training_inputs_does_not_grow_with_the_levels():
    def peak_bytes(levels):
        row = np.arange(15_000)
        run = final_run(pd.DataFrame({"place": [f"p{n}" for n in row % levels]}), row % 2, row % 3)
        form, rows = run.preprocessing, np.sort(np.concatenate(run.training_rows))
        tracemalloc.start()
        try:
            form.for_training(run.data, rows)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(4908) < 1.1 * peak_bytes(100)


def test_many_targets_do_not_widen_a_column_beyond_its_limit():
    x = pd.DataFrame({"place": [f"p{row % 100}" for row in range(300)]})
    y = np.random.default_rng(0).normal(size=(300, 50))
    data = load_data((x, y, SITES[:300]), task="regression")
    form = fitted_preprocessing(data)
    assert form.for_training(data, np.arange(300)).shape == (300, 32 + 16)


def test_a_column_in_which_no_text_repeats_is_refused():
    with pytest.raises(UserError, match="hardly any repeats"):
        final_run(pd.DataFrame({"remark": [f"row {i}" for i in range(3000)], "x": COIN}))
