"""Sets of domains, official splits, the future, subgroups and many domains."""

import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from datjax import Study, UserError, fit, run
from datjax.algorithms import ALGORITHMS, Algorithm, HParams, init_state
from datjax.data.sampling import make_sampler
from datjax.data.tabular.cells import code
from datjax.data.tabular.domain_columns import by_period
from datjax.support.former_rules import Former
from tests.algorithms import toy
from tests.layouts import write_image
from tests.plans import jobs_of, jobs_of_call, plan_call
from tests.studies import records, store_spec, stored_spec

slow = pytest.mark.slow
EXPERIMENTS = Path(__file__).parents[2] / "experiments"
COLUMNS = {"label": "y", "domain": "site", "ignore": ["part", "person", "sex"]}
SMALL = {"algorithm": "erm", "steps": 30, "width": 8, "lr": 0.03, "eval_every": 15}
PROTOCOLS = {
    "held out": {"test_domain": "s5"},
    "single source": {"train_domain": "s1"},
    "sets": {"pool": True, "train_domain": "s1,s2", "test_domain": "s5,s10"},
    "validated": {"val_domain": "s2", "test_domain": "s5"},
    "folds": {"folds": 2, "val_domain": "s1"},
    "next": {"test_domain": "next"},
    "next, left out": {"test_domain": "next", "select": "leave-one-out"},
    "official": {"split": "part"},
    "official, no val": {
        "split": "part",
        "split_roles": {"train": ["train", "val"], "test": "test"},
    },
}


def visits(rows=600, seed=0, sites=("s1", "s2", "s3", "s5", "s10")):
    """People, sites and parts all cross each other."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.normal(size=rows), "site": np.resize(sites, rows)})
    frame["sex"] = random.choice(["f", "m"], rows, p=[0.3, 0.7])
    frame["y"] = (frame.x + random.normal(0, 0.7, rows) > (frame.sex == "f")).astype(int)
    frame["part"] = random.choice(["train", "val", "test"], rows, p=[0.6, 0.15, 0.25])
    return frame.assign(person=random.integers(rows // 2, size=rows))


def planned(data, **asked):
    workspace = jobs_of_call(data=data, **asked)
    return workspace.spec, workspace


def roles(**asked):
    spec, _ = planned(visits(), **COLUMNS, algorithm="erm", **asked)
    (dataset,) = spec.datasets.values()
    parts = ((one.train_envs(dataset), one.val_envs, one.test_envs) for one in spec.runs)
    return [[{dataset.domains[env] for env in envs} for envs in part] for part in parts]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_no_test_row_or_its_group_reaches_training_scaling_or_selection(protocol, seed):
    frame = visits(seed=seed)
    frame["x"] += 3 * (frame.site == "s10") + 2 * (frame.part == "test")
    asked = COLUMNS | PROTOCOLS[protocol] | {"group": "person", "seed": seed, "algorithm": "erm"}
    spec, workspace = planned(frame, **asked)
    (dataset,), time = spec.datasets.values(), frame.site.str[1:].astype(int)
    for one in spec.runs:
        job, model = workspace.job(one)
        trained = np.unique(job.sampler.batches(range(200)))
        judges = one.val_envs or one.train_envs(dataset)
        choosing = np.concatenate([job.splits[env].out_rows for env in judges])
        tested = frame.site.isin([dataset.domains[env] for env in one.test_envs])
        tested = frame.part == "test" if "split" in asked else tested
        sides = [set(frame.person[rows]) for rows in (trained, choosing, tested)]
        assert all(sides) and sum(map(len, sides)) == len(set().union(*sides))
        scored = np.concatenate([job.splits[env].in_rows for env in one.test_envs])
        assert tested[scored].all() and ("split" not in asked or len(scored) == tested.sum())
        x = frame.x[trained]
        assert model.preprocessing.columns[0].mean == pytest.approx(
            x.clip(*x.quantile([0.01, 0.99])).mean(), abs=1e-5
        )
        if protocol.startswith("next"):
            assert time[[*trained, *choosing]].max() < time[tested].max()


def test_groups_beside_arrays_are_kept_apart_and_a_validation_domain_may_be_one_group():
    frame = visits()
    groups = frame.person.where(frame.site != "s1", -1)
    data = frame[["x"]].to_numpy(), frame.y, frame.site, groups
    spec, workspace = planned(data, algorithm="erm", folds=2, val_domain="s1")
    for one in spec.runs:
        tested = np.isin(workspace.run_data(one).data.domain, one.test_envs)
        assert set(groups[np.concatenate(workspace.run_data(one).training_rows)]).isdisjoint(
            groups[tested]
        )


@pytest.mark.parametrize(
    "in_time",
    [
        ["112023", "122023", "012024"],
        ["1123", "1223", "0124"],
        ["301223", "311223", "010124"],
        ["20112023", "20122023", "20012024"],
        ["Q3 2023", "Q4 2023", "Q1 2024"],
        ["11.2023", "12.2023", "01.2024"],
        ["Nov", "Dec", "Jan"],
        ["2020.1", "2020.2", "2020.10"],
    ],
)
def test_going_forward_stops_where_the_names_may_not_give_the_order(in_time):
    frame, asked = visits(sites=in_time), COLUMNS | {"test_domain": "next", "verbatim": True}
    with pytest.raises(UserError, match=r"order in time.*domain_order"):
        run(frame, **asked, dry_run=True)
    spec, _ = planned(frame, **asked, domain_order=in_time, algorithm="erm")
    (dataset,) = spec.datasets.values()
    assert [dataset.domains[one.test_envs[0]] for one in spec.runs] == in_time[1:]


@pytest.mark.parametrize(
    "in_time",
    [
        ["batch2", "batch9", "batch10"],
        ["1999", "2012", "2024"],
        ["202311", "202312", "202401"],
        ["20231130", "20231201", "20240101"],
        ["2023-Q4", "2024-Q1", "2024-Q2"],
        ["500", "1000", "1500"],
    ],
)
def test_going_forward_follows_names_that_give_the_order(in_time):
    asked = {"data": visits(sites=in_time), "test_domain": "next", "algorithm": "erm"}
    plan = plan_call(**COLUMNS | asked)
    (dataset,) = plan.spec.datasets.values()
    assert not plan.objections
    assert [dataset.domains[one.test_envs[0]] for one in plan.spec.runs] == in_time[1:]


def test_periods_go_forward_unless_asked_otherwise_or_the_study_held_each_out(tmp_path):
    frame = visits(sites=["2024-01-15", "2024-02-15", "2024-03-15"])
    asked = COLUMNS | {"data": frame, "period": "month", "algorithm": "erm", "out": tmp_path}

    def divisions(**more):
        spec = plan_call(**asked, **more).spec
        return [(one.train_envs(spec.datasets["data"]), one.test_envs) for one in spec.runs]

    forward, each = [((0,), (1,)), ((0, 1), (2,))], [((1, 2), (0,)), ((0, 2), (1,)), ((0, 1), (2,))]
    assert divisions() == forward and divisions(test_domain="each") == each
    assert divisions(test_domain="none") == [((0, 1, 2), ())]
    assert divisions(folds=2) == [((1,), (0, 2)), ((0, 2), (1,))]
    for began_with, expected in [("each", each), ("next", forward), ("2024-03", forward)]:
        store_spec(tmp_path, plan_call(**asked, test_domain=began_with).spec)
        assert divisions() == expected


@slow
def test_a_stored_study_keeps_its_leaking_split_and_says_so(tmp_path):
    asked = COLUMNS | SMALL | {"group": "person", "test_domain": "s5", "out": tmp_path}
    assert "trained on" not in run(visits(), **asked).report()
    spec = stored_spec(tmp_path)
    runs = tuple(one.model_copy(update={"apart": False}) for one in spec.runs)
    dataset = spec.datasets["data"].model_copy(update={"former_rules": (Former.GROUPS_CROSS,)})
    store_spec(tmp_path, spec, runs=runs, datasets={"data": dataset})  # as a release's is read
    report = run(visits(), **asked, trials=2).report()
    assert [one.apart for one in stored_spec(tmp_path).runs] == [False, False]
    assert "tested on groups that they trained on" in " ".join(report.split())


@slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_test_rows_values_and_labels_leave_no_trace_in_the_weights_or_the_summary(protocol):
    """Nor do those of any other rows of the same people."""
    asked = COLUMNS | SMALL | PROTOCOLS[protocol] | {"group": "person", "select": "last"}
    spec, workspace = planned(clean := visits(), **asked)
    last = max(spec.runs, key=lambda one: one.test_envs)
    tested = np.isin(workspace.run_data(last).data.domain, last.test_envs)
    hidden = clean.person.isin(clean.person[tested])
    poisoned = clean.assign(x=clean.x.mask(hidden, 50 + clean.x), y=clean.y.mask(hidden, 0))
    first, second = (
        safetensors.numpy.load_file(study.folder / last.name / "model.safetensors")
        for study in [run(clean, **asked), run(poisoned, **asked)]
    )
    assert any(name.startswith("summary/") for name in first)
    np.testing.assert_equal(first, second)


@slow
def test_a_final_model_leaves_out_the_official_test_rows_unless_they_are_named(tmp_path):
    frame, asked = visits(), COLUMNS | SMALL | {"split": "part", "group": "person"}
    study = run(frame, **asked)
    final = run(from_=study, test_domain="none")
    assert final.runs().train_domains[0] == study.runs().train_domains[0]
    assert "test" not in final.runs().train_domains[0] and "test" not in str(final.model())
    spec, workspace = planned(frame, **asked, test_domain="none")
    trained = frame.person[np.concatenate(workspace.run_data(spec.runs[0]).training_rows)]
    assert not trained.isin(frame.person[frame.part == "test"]).any()
    whole = run(from_=study, test_domain="none", pool=True, train_domain="each")
    assert "test" in whole.runs().train_domains[0]
    with pytest.raises(UserError, match="holds out only the official test rows"):
        final.model().calibrate(study)
    assert "test" in whole.model()._saved.spec.training_domains  # and so it may be calibrated


def test_only_the_training_rows_of_an_official_split_need_a_domain():
    frame = visits()
    frame.loc[frame.part != "train", "site"] = None
    parts = frame.site.str.cat(frame.sex, "/").fillna(frame.part)
    frame["part"] = frame.part.map({"train": 0, "val": 1, "test": 2})
    frame.loc[len(frame)] = {"part": -1}  # with no label, it is no role
    spec, workspace = planned(frame, **COLUMNS | {"domain": ["site", "sex"]}, split="part")
    data = workspace.run_data(spec.runs[0]).data
    counts = dict(zip(data.domains, np.bincount(data.domain), strict=True))
    assert counts == parts.value_counts().to_dict()


@slow
def test_a_frame_is_scored_by_the_models_periods_and_subgroups():
    frame = visits().assign(site=pd.date_range("2023-01-01", periods=600, freq="12h"))
    asked = COLUMNS | SMALL | {"period": "quarter", "subgroup": "sex", "test_domain": "2023-Q4"}
    model = run(frame, **asked).model()
    scores = model.score(frame, "y", "site").set_index("domain")
    assert scores.trained_on[["2023-Q1", "2023-Q4"]].tolist() == [True, False]
    last = frame[frame.site >= "2023-10-01"]
    counted = 100 * (model.predict(last) == last.y).groupby([last.sex, last.y]).mean()
    assert scores["worst-group"]["2023-Q4"] == pytest.approx(counted.min())


@slow
def test_protocols_and_algorithms_join_a_study(tmp_path):
    frame = visits(sites=["s1", "s2", "s3"])
    asked = COLUMNS | SMALL | {"out": tmp_path / "s", "devices": 1}
    run(frame, **asked, test_domain="next")
    study = run(frame, **asked | {"algorithm": ["erm", "coral"]}, test_domain="next")
    scores = study.scores()
    assert list(scores.test_domain) == ["s3", "average"] * 2 and scores["mean"].notna().all()
    assert (
        run(from_=study, test_domain="none", algorithm="coral", dry_run=True).runs().algorithm[0]
        == "coral"
    )
    assert run(frame, **asked, test_domain="s3").model("erm", "s3").history.step.max() == 29
    run(frame, **asked, folds=2)
    with pytest.raises(UserError, match="folds was 2"):
        run(frame, **asked, folds=3)
    run(frame, **asked | {"out": tmp_path / "v"}, val_domain="s1", test_domain="s3")
    with pytest.raises(UserError, match="validation domains"):
        Study(tmp_path / "s", tmp_path / "v")


def test_each_protocol_gives_its_roles():
    assert roles(pool=True, train_domain="s1,s2") == [[{"s1", "s2"}, set(), {"s3", "s5", "s10"}]]
    assert roles(pool=True, test_domain="s1", val_domain="s2,s3") == [
        [{"s5", "s10"}, {"s2", "s3"}, {"s1"}]
    ]
    assert roles(test_domain="next", train_domain="s3") == [
        [{"s1", "s2", "s3"}, set(), {"s5"}],
        [{"s1", "s2", "s3", "s5"}, set(), {"s10"}],
    ]
    assert roles(test_domain="next", domain_order="s5,s1") == [[{"s5"}, set(), {"s1"}]]
    first, second = roles(folds=2)
    assert first[0] == second[2] and second[0] == first[2] and len(first[0] | first[2]) == 5


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"pool": True, "train_domain": "s1,s2", "test_domain": "s2"}, "s2 cannot be in both"),
        ({"pool": True, "folds": 2}, "Choose one of"),
        ({"folds": 6}, "5 test domains"),
        ({"val_domain": "s1", "test_domain": "s1"}, "is the validation domain"),
        ({"test_domain": "next", "val_domain": "s10"}, "no later domain"),
        ({"split": "part", "test_domain": "s1"}, "decides which rows"),
        ({"split": "part", "val_domain": "s1"}, "decides which rows"),
        ({"val_domain": "none"}, "takes the names of domains"),
        ({"split": "sex"}, "its values are: f, m"),
        ({"split": "part", "split_roles": "train=trian"}, "Did you mean 'train'"),
        ({"metric": "worst-group"}, "needs subgroup="),
        ({"balance": "groups"}, "needs subgroup="),
        ({"balance": "rows", "algorithm": "groupdro"}, "as many rows of each domain"),
        ({"domains_per_step": 1, "algorithm": "coral"}, "at least 2"),
        ({"test_domain": "next", "group": "sex", "select": "last", "holdout": 0}, "Every group of"),
    ],
)
def test_what_cannot_work_is_refused(asked, message):
    with pytest.raises(UserError, match=message):
        run(visits(), **COLUMNS | SMALL | asked)


@pytest.mark.parametrize(
    ("dates", "period", "expected"),
    [
        (
            ["2024-11-30 08:00:00", "2024/2/1", "20231231"],
            "quarter",
            ["2024-Q4", "2024-Q1", "2023-Q4"],
        ),
        (["01.02.2024", "03.04.2024"], "month", ["2024-02", "2024-04"]),
        (["1/2/2024", "1/13/2024"], "month", ["2024-01", "2024-01"]),
        (["1/2/2024", "2023"], "year", ["2024", "2023"]),
        (["1/2/2024", "3/4/2024"], "month", "tells the day from the month"),
        (
            ["15-Mar-2023", "3/25/23", "04/2023", "2023 Q3"],
            "month",
            ["2023-03"] * 2 + ["2023-04", "2023-07"],
        ),
        (["31/12/2023 23:30 -05:00"], "year", ["2023"]),
        (["2024-13-01"], "month", "must hold dates"),
    ],
)
def test_dates_become_periods_unless_they_are_ambiguous(dates, period, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            by_period(code(dates), period, "t")
    else:
        found = by_period(code(dates), period, "t")
        assert [found.names[i] for i in found.codes] == expected


# In wilds 2.0.0: the pixels, the images of a step, the epochs and the training images
WILDS = {
    "camelyon17": (96, 32, 10, 302_436),
    "iwildcam": (448, 16, 12, 129_809),
    "waterbirds": (224, 128, 300, 4_795),
}


@pytest.mark.parametrize("name", WILDS)
def test_the_study_files_read_the_published_layouts(name, tmp_path):
    """The columns and the paths are those that the package wilds 2.0.0 reads."""
    n = np.arange(60)
    if name == "camelyon17":
        frame = pd.DataFrame(
            {"patient": "004", "node": 4, "x_coord": n, "y_coord": 7, "tumor": n % 2}
        )
        frame = frame.assign(slide=0, center=n % 5, split=n // 50)
        files = [f"patches/patient_004_node_4/patch_patient_004_node_4_x_{i}_y_7.png" for i in n]
        expected = {"0": 10, "3": 10, "4": 10, "val": 12, "test": 12}
    elif name == "iwildcam":
        parts = np.repeat(["train", "val", "test", "id_val", "id_test"], 12)
        frame = pd.DataFrame({"split": parts, "location_remapped": n // 6, "y": n % 2})
        frame["filename"] = [f"{i}.jpg" for i in n]
        files, expected = "train/" + frame.filename, {"0": 6, "1": 6, "val": 12, "test": 12}
    else:
        files = [f"001.Albatross/{i}.jpg" for i in n]
        frame = pd.DataFrame(
            {"img_filename": files, "y": n % 2, "split": n // 20, "place": n // 2 % 2}
        )
        frame["place_filename"] = "/o/ocean/1.jpg"
        expected = dict.fromkeys(["0/0", "0/1", "1/0", "1/1"], 5) | {"val": 20, "test": 20}
    for file in files:
        write_image(tmp_path / file)
    frame.to_csv(tmp_path / "metadata.csv", index=name == "camelyon17")
    asked = {"file": EXPERIMENTS / f"wilds/{name}.toml", "image_size": 8, "cache_dir": tmp_path}
    spec, workspace = planned(tmp_path / "metadata.csv", **asked)
    data = workspace.run_data(spec.runs[0]).data
    assert dict(zip(data.domains, np.bincount(data.domain), strict=True)) == expected
    assert {(one.val_envs, one.test_envs) for one in spec.runs} == {
        ((len(expected) - 2,), (len(expected) - 1,))
    }

    del asked["image_size"]
    spec, _ = planned(tmp_path / "metadata.csv", **asked)
    pixels, batch, epochs, images = WILDS[name]
    for one in spec.runs:
        values = spec.values(one)
        domains = values["domains_per_step"] or len(expected) - 2
        assert (values["image_size"], domains * values["batch_size"]) == (pixels, batch)
        assert values["steps"] == epochs * values["eval_every"] == epochs * -(-images // batch)
        assert (values["keep_aspect"], values["resample"]) == (False, "bilinear")
        assert not values["frozen"] and values["augment"] == values["average"] == "none"
    assert spec.values(spec.runs[0])["balance"] == "rows"
    if name == "camelyon17":
        spec, _ = planned(tmp_path / "metadata.csv", **asked, model="dinov2-small", frozen=True)
        assert jobs_of(spec).resolve(spec.runs[0]).options.image_size == 98


def test_each_balance_and_a_sample_of_domains_draw_as_they_say():
    frame = pd.concat(
        [visits(900, sites=["big"]), visits(300, 1, ["a", "b", "c"])], ignore_index=True
    )

    def drawn(**settings):
        spec, workspace = planned(
            frame, **COLUMNS, algorithm="erm", subgroup="sex", test_domain="c", **settings
        )
        sampler = workspace.job(spec.runs[0])[0].sampler
        return sampler, frame.iloc[sampler.batches(range(300)).ravel()]

    assert_allclose((drawn()[1].site == "big").mean(), 1 / 3)
    assert_allclose((drawn(balance="rows")[1].site == "big").mean(), 9 / 11, atol=0.01)
    assert_allclose(
        drawn(balance="groups")[1].value_counts(["sex", "y"], normalize=True), 0.25, atol=0.01
    )
    sampler, rows = drawn(domains_per_step=2)
    domains = sampler.domains(range(300))
    assert_array_equal(
        rows.site.to_numpy().reshape(300, -1, 2)[:, 5], np.array(["a", "b", "big"])[domains]
    )
    assert_allclose(np.bincount(domains.ravel()) / 600, 1 / 3, atol=0.04)
    assert (domains[:, 0] != domains[:, 1]).all() and rows.index.nunique() > 850
    assert make_sampler([np.arange(3)], 2, 0).domains([0]) is None


@slow
@pytest.mark.parametrize("name", ["fish", "mldg", "andmask", "groupdro", "dat", "ensemble-uat"])
def test_domains_in_a_loop_equal_domains_written_out(name, monkeypatch):
    hp = toy.settings(name, order="sequential" if name == "dat" else "joint")
    state, given = toy.start(name, toy.LIVE_TASK, hp), toy.examples(toy.LIVE_TASK, 8)
    found = []
    for unrolled in (8, 0):
        monkeypatch.setattr("datjax.core.loops.UNROLLED", unrolled)
        step = jax.jit(lambda *given: toy.step.__wrapped__(name, toy.LIVE_TASK, *given))
        found.append(jax.tree.leaves(step(hp, state, *given, toy.keys())))
    for written, looped in zip(*found, strict=True):
        assert_allclose(written, looped, atol=1e-5)


@slow
def test_subgroup_scores_are_those_that_pandas_counts(tmp_path, datjax):
    frame = visits(1200)
    frame.to_csv(file := tmp_path / "t.csv", index=False)
    asked = COLUMNS | SMALL | {"split": "part", "subgroup": "sex", "metric": "worst-group"}
    study = run(
        file,
        **asked,
        balance="groups",
        baselines="linear",
        adapt="none,infomax",
        out=tmp_path / "s",
    )
    test, model = frame[frame.part == "test"], study.model("erm")
    counted = 100 * (model.predict(test).astype(int) == test.y).groupby([test.sex, test.y]).mean()
    cells = study.scores().query("test_domain == 'test'").set_index("algorithm")
    assert cells["mean"]["erm"] == pytest.approx(counted.min())
    assert [one["accuracy"] for one in cells.subgroups["erm"].values()] == pytest.approx(
        list(counted)
    )
    for label in ("linear", "erm+infomax"):
        assert min(one["accuracy"] for one in cells.subgroups[label].values()) == pytest.approx(
            cells["mean"][label]
        )
    assert set(cells.rows) == {len(test)} and "f, 1" in study.report()
    test.to_csv(tmp_path / "test.csv", index=False)
    scoring = "score", tmp_path / "s", tmp_path / "test.csv", "--algorithm", "erm"
    subgroups = json.loads(datjax(*scoring, "--format", "json").out)["subgroups"]
    assert [one["accuracy"] for one in subgroups] == pytest.approx(list(counted))
    assert [one["rows"] for one in subgroups] == list(test.groupby(["sex", "y"]).size())
    assert "f, 1" in datjax(*scoring).out.partition("Subgroups")[2]
    assert (
        model.history.attrs["step"]
        == model.history.step[model.history.val_out_worst_group.idxmax()]
    )
    test.drop(columns="site").to_csv(file := tmp_path / "test.csv", index=False)
    scored = datjax("score", study.folder, file, "--algorithm", "erm", "--format", "json").out
    assert json.loads(scored)["scores"][0]["worst-group"] == pytest.approx(counted.min())


@slow
def test_going_forward_is_searched_resumed_adapted_rerun_and_made_final(tmp_path, datjax):
    frame = visits().assign(
        site=lambda f: pd.to_datetime("2020-01-15") + pd.to_timedelta(f.index % 4 * 92, "D")
    )
    frame.to_csv(file := tmp_path / "t.csv", index=False)
    asked = (
        COLUMNS
        | SMALL
        | {
            "period": "quarter",
            "test_domain": "next",
            "adapt": "none,infomax",
            "out": tmp_path / "s",
        }
    )
    asked |= {"algorithm": "coral"}
    run(file, **asked)
    study = run(file, **asked, draws=2)
    assert list(study.scores().query("algorithm == 'coral'").test_domain) == [
        "2020-Q3",
        "2020-Q4",
        "average",
    ]
    assert len(study.plot().axes[0].lines[0].get_ydata()) == 2
    datjax(
        "report", study.folder, "--settings", tmp_path / "chosen", "--figures", tmp_path / "figures"
    )
    settings = min((tmp_path / "chosen").glob("*_coral_*.toml"))
    (again,) = records(run(settings, out=tmp_path / "again").folder).values()
    assert [r["loss"] for r in again] in [
        [r["loss"] for r in one] for one in records(study.folder).values()
    ]
    final = run(from_=study, test_domain="none")
    assert final.runs().train_domains[0].count("2020") == 4


@slow
def test_many_small_domains_are_folded_and_told(tmp_path, caplog):
    frame = visits(700, sites=[f"d{n}" for n in range(30)])
    frame.loc[:2, "site"] = "one", "two", "two"
    frame.loc[frame.site.isin(["d1", "d2", "d3", "d4"]), "y"] = 0
    study = run(frame, **COLUMNS | SMALL | {"algorithm": "dat"}, folds=2, domains_per_step=4)
    assert caplog.text.count("no row of") == 1
    *cells, average = json.loads(study.report("json"))["cells"]
    means, by_name = [cell["mean"] for cell in cells], {cell["test_domain"]: cell for cell in cells}
    assert len(cells) == 32 and (by_name["one"]["rows"], by_name["two"]["rows"]) == (1, 2)
    assert "fewer than 20 rows" in by_name["two"]["warnings"][-1]
    assert average["tenth_percentile"] == pytest.approx(np.percentile(means, 10))
    assert "average 10th percentile worst" in " ".join(study.report().split())
    assert study.report("html").count("<img") == 2
    model = study.model(test_domain="d7")
    assert len(model.deltas) == 16 and "d7" not in model.deltas


@slow
def test_sampling_all_domains_is_plain_dat_and_undeclared_state_refuses_it():
    frame, small = visits(), SMALL | {"algorithm": "dat"}
    data = frame[["x"]], frame.y, frame.site
    plain, sampled = (fit(*data, **small, **more) for more in ({}, {"domains_per_step": 5}))
    assert_array_equal(plain.logits(frame), sampled.logits(frame))

    def init(task, hp, key):
        return init_state(task, hp, key).replace(extra=jax.numpy.zeros(task.num_domains))

    def step(task, hp, state, batch, draws):
        return ALGORITHMS["erm"].step(task, hp, state.replace(extra=state.extra + 1), batch)

    counting = Algorithm(HParams, step, init, deltas=lambda task, hp, extra: extra[:, None])
    options = SMALL | {"domains_per_step": 2, "select": "last"}
    with pytest.raises(UserError, match="by_domain"):
        fit(*data, **options | {"algorithm": counting})
    counts = fit(*data, **options | {"algorithm": counting._replace(by_domain=True)}).deltas
    assert sum(counts.values()) == 2 * 30 and min(counts.values()) > 5
