import random

import pytest

from datjax.errors import UserError
from datjax.study.store.spec import StudySpec, slug
from datjax.support.settings import Range, seed_hash
from tests.layouts import write_folder
from tests.plans import plan, plan_call


def values(spec, label, draw=0, trial=0):
    (methods,) = spec.methods.values()
    return methods[label].values(draw, trial)


def test_seeds_and_draws_are_domainbeds():
    assert seed_hash(0, 0) == 894182419
    assert seed_hash("VLCS", "ERM", [3], 1, 1) == 1726329315
    drawn = values(plan(data="vlcs", preset="domainbed"), "erm", draw=1, trial=1)
    assert (drawn["lr"], drawn["batch_size"]) == (2.2352558725944602e-05, 8)


@pytest.mark.parametrize(
    ("preset", "data", "expected"),
    [
        ("domainbed", "pacs", {"model": "resnet50", "batch_norm": "frozen", "holdout": 0.2}),
        ("domainbed", "pacs", {"lr": 5e-5, "batch_size": 32, "eval_every": 300, "steps": 5001}),
        ("domainbed", "cmnist", {"lr": 1e-3, "batch_size": 64, "eval_every": 100}),
        ("domainbed", "domainnet", {"eval_every": 1000, "augment": "domainbed"}),
        ("oodbench", "terra", {"model": "resnet18", "batch_norm": "live", "holdout": 0.1}),
        ("oodbench", "pacs", {"augment": "jigen", "weights": "timm/resnet18.tv_in1k"}),
        ("oodbench", "nico", {"weights": None, "eval_every": 200}),
        ("oodbench", "cmnist-irm", {"model": "mlp", "width": 390, "eval_every": 500}),
    ],
)
def test_presets_follow_the_protocols(preset, data, expected):
    assert values(plan(data=data, preset=preset), "erm").items() >= expected.items()


@pytest.mark.parametrize("preset", ["paper", "domainbed", "oodbench"])
@pytest.mark.parametrize("data", ["pacs", "cmnist"])
def test_a_preset_computes_as_pytorch_does_unless_told_otherwise(preset, data):
    asked = {"data": data, "preset": preset, "algorithm": "dat", "draws": 1, "trials": 1}
    assert values(plan(**asked), "dat").items() >= {"precision": "float32", "tf32": True}.items()
    assert values(plan(**asked, set={"precision": "auto"}), "dat")["precision"] == "auto"
    assert values(plan(data=data), "dat").items() >= {"precision": "auto", "tf32": False}.items()


def test_each_data_set_may_have_test_domains_of_its_own():
    file = {"data": ["pacs", "cmnist"], "on": {"cmnist": {"test_domain": "-90%"}}}

    def held_out(**flags):
        return [(run.dataset, *run.test_envs) for run in plan(file, algorithm="erm", **flags).runs]

    assert held_out() == [*(("pacs", env) for env in range(4)), ("cmnist", 2)]
    assert held_out(data="cmnist", test_domain="+80%") == [("cmnist", 1)]


def test_the_protocol_is_240_runs_on_pacs_and_leave_one_out_adds_only_its_pairs():
    asked = {"data": "pacs", "preset": "domainbed", "algorithm": "erm"}
    assert len(plan(**asked).runs) == 4 * 20 * 3
    assert len(plan(**asked, select="leave-one-out").runs) == (4 + 6) * 20 * 3
    assert len(plan(**asked, select="leave-one-out", test_domain="sketch").runs) == (1 + 3) * 60
    assert len(plan(**asked, select="last").runs) == 4 * 3


@pytest.mark.parametrize(
    ("data", "flags", "expected"),
    [
        ("pacs", {"test_domain": "Art-Painting,sketch"}, [((1, 2, 3), (0,)), ((0, 1, 2), (3,))]),
        ("cmnist", {"test_domain": "-90%"}, [((0, 1), (2,))]),
        ("cmnist", {"test_domain": "none"}, [((0, 1, 2), ())]),
        ("cmnist", {"train_domain": "+80%"}, [((1,), (0, 2))]),
        ("nico", {}, [((0, 1), (3,))]),
        ("nico", {"train_domain": "each"}, [((0,), (3,)), ((1,), (3,))]),
    ],
)
def test_roles_of_the_domains(data, flags, expected):
    spec = plan(data=data, algorithm="erm", **flags)
    dataset = spec.datasets[data]
    assert [(run.train_envs(dataset), run.test_envs) for run in spec.runs] == expected


def test_a_setting_reaches_one_algorithm_or_all_that_have_it():
    spec = plan(
        data="cmnist",
        algorithm=["erm", "uat", "dat"],
        set={"dat.eps": "3", "eps": "2", "LR": "0.5"},
    )
    assert [values(spec, name, 1)["eps"] for name in ("uat", "dat")] == [2, 3]
    assert values(spec, "erm", 1)["lr"] == 0.5


def test_flags_override_variants_and_variants_the_file():
    file = {
        "data": "cmnist",
        "set": {"eps": 5, "alpha": 5, "steps": 5},
        "variant": {"mine": {"algorithm": "dat", "set": {"alpha": 6, "steps": 6}}},
    }
    found = values(plan(file, steps=7), "mine")
    assert (found["eps"], found["alpha"], found["steps"]) == (5, 6, 7)


def test_an_algorithms_own_settings_outlast_the_data_sets():
    spec = plan(data="pacs", preset="domainbed", algorithm=["arm", "dann"])
    assert {values(spec, "arm", draw)["batch_size"] for draw in range(5)} == {8}
    space = spec.methods["pacs"]["dann"].space
    assert space["lr_g"] == space["lr_d"] == space["lr"] != Range(1e-3)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("dinov2-small", True)),
        ({"frozen": True, "image_size": 112}, ("dinov2-small", True)),
        ({"frozen": False}, ("resnet18", False)),
        ({"augment": "jigen"}, ("resnet18", False)),
        ({"model": "dinov2-small"}, ("dinov2-small", False)),
        ({"model": "resnet50", "frozen": True}, ("resnet50", True)),
        ({"preset": "domainbed"}, ("resnet50", False)),
    ],
)
def test_own_images_get_a_frozen_model_unless_the_user_asks_to_train_one(tmp_path, flags, expected):
    write_folder(tmp_path)
    found = values(plan(data=str(tmp_path), **flags), "erm")
    assert (found["model"], found["frozen"]) == expected


def test_a_grid_is_crossed_with_the_random_draws():
    file = {"data": "cmnist-irm", "grid": {"dat.eps": [1, 2], "dat.norm": ["l2", "linf"]}}
    spec = plan(file, draws=2)
    assert [sum(run.method == name for run in spec.runs) for name in ("erm", "dat")] == [2, 8]
    drawn = [values(spec, "dat", draw) for draw in range(8)]
    assert [(v["eps"], v["norm"]) for v in drawn] == [
        (e, n) for e in (1, 2) for n in ("l2", "linf")
    ] * 2
    assert len({v["lr"] for v in drawn}) == 2


def test_a_grid_reaches_the_settings_that_follow_it():
    file = {"data": "cmnist-irm", "algorithm": "dann", "grid": {"lr": [0.1, 0.2]}}
    spec = plan(file, set={"lr_d": 0.5})
    drawn = [values(spec, "dann", draw) for draw in range(2)]
    assert [(v["lr_g"], v["lr_d"]) for v in drawn] == [(0.1, 0.5), (0.2, 0.5)]


def test_a_choice_may_include_none():
    spec = plan({"data": "cmnist-irm", "search": {"eval_limit": {"choice": [5, "none"]}}})
    assert {values(spec, "erm", draw)["eval_limit"] for draw in range(20)} == {5, None}


def test_a_test_domain_narrows_a_single_source_study():
    runs = plan({"data": "pacs", "train_domain": "each"}, test_domain="sketch").runs
    assert {(run.kind, run.test_envs) for run in runs} == {("single-source", (3,))}


def test_draw_0_lies_in_a_range_that_is_asked_for():
    spec = plan({"data": "cmnist", "search": {"dat": {"eps": {"log10": [-4, -2]}}}})
    assert values(spec, "dat")["eps"] == pytest.approx(1e-3)
    assert all(1e-4 <= values(spec, "dat", draw)["eps"] <= 1e-2 for draw in range(20))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data": "pcas"}, "Did you mean 'pacs'"),
        ({"data": "./nowhere"}, "no folder or file"),
        ({"algorithm": "datt"}, "Choose from: erm, irm"),
        ({"model": "resnet"}, "resnet18"),
        ({"test_domain": "90%"}, r"\+90%, \+80%, -90%"),
        ({"set": {"epss": 1}}, "Did you mean 'eps'"),
        ({"set": {"erm.eps": 1}}, "setting of erm"),
        ({"set": {"irm.lr": 1}}, "Choose from: erm, dat"),
        ({"set": {"lr": "fast"}}, "lr must be a number"),
        ({"set": {"norm": "l3"}}, "l2, linf"),
        ({"steps": 0}, "steps must be a whole number from 1"),
        ({"select": "best"}, "training-domain"),
        ({"select": "ood-validation"}, "needs a validation domain"),
        ({"select": "oracle", "test_domain": "none"}, "needs a test domain"),
        ({"preset": "domain"}, "domainbed, oodbench"),
        ({"frozen": True}, "needs a pretrained model"),
        ({"draws": 10_000, "trials": 1000}, "at most"),
        ({"on": {"pcas": {}}}, "pacs"),
        ({"on": {"mlp": {"select": "last"}}}, "cannot set select"),
        ({"on": {"mlp": {"test_domain": "-90%"}}}, "cannot set test_domain"),
        ({"group": "patient"}, "cmnist is a benchmark"),
    ],
)
def test_mistakes_are_named_with_the_choices(flags, message):
    file = {"on": flags.pop("on")} if "on" in flags else {}
    with pytest.raises(UserError, match=message):
        plan(file, **{"data": "cmnist"} | flags)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"algoritm = 'erm'", "Did you mean 'algorithm'"),
        (b"[search]\nlr = [1, 2]", r"search\.lr: must be like"),
        ("data = “pacs”".encode(), "curly quotes"),
        (b"draws = ", "not valid TOML"),
        ("about = 'é'".encode("cp1252"), "UTF-8"),
    ],
)
def test_mistakes_in_a_file(tmp_path, content, message):
    (tmp_path / "study.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        plan(tmp_path / "study.toml")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = 'data = "pacs"\ntest-domain = "sketch"\n[set]\ndat.eps = 2\n'
    (tmp_path / "a.toml").write_text(text)
    (tmp_path / "b.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert plan(tmp_path / "a.toml") == plan(tmp_path / "b.toml")


ODD = [0, 1, -1, 2.5, 1e300, float("nan"), float("inf"), 10**30, True, "", "none", "nan", "1e-3"]
ODD += [
    "l2",
    "é/\0",
    "~nobody",
    "a.py:b",
    "a.py",
    "x" * 300,
    [],
    [1, 2],
    ["a"],
    [[1]],
    {},
    {"a": 1},
]
ODD += [
    {kind: ends} for kind in ("log10", "uniform", "choice") for ends in ([-1, 1], [9, 999], ["a"])
]
NAMES = [
    "lr",
    "dat.eps",
    "batch_size",
    "norm",
    "clip",
    "loss_clamp",
    "steps",
    "eval_every",
    "model",
]
NAMES += ["weights", "frozen", "image_size", "holdout", "", ".", "a.b.c", "run_seed"]
KEYS = ["data", "data_dir", "algorithm", "preset", "draws", "seed", "test_domain", "train_domain"]
KEYS += ["metric", "select", "variant", "on", "set", "grid", "search", "separator", "ignore"]


@pytest.mark.parametrize("seed", range(4))
def test_any_value_gives_a_valid_study_or_a_message(seed):
    chooser, valid = random.Random(seed), 0
    for _ in range(150):
        table = chooser.choice(["set", "default", "search", "grid", None])
        key, value = chooser.choice(NAMES if table else KEYS), chooser.choice(ODD)
        file = {"data": "pacs", "draws": 2} | ({table: {key: value}} if table else {key: value})
        try:
            spec = plan(file)
        except UserError:
            continue
        valid += 1
        stored = StudySpec.model_validate_json(spec.model_dump_json())
        assert all(stored.values(run) == spec.values(run) for run in spec.runs), file
    assert valid


def test_names_stay_inside_their_folder_and_apart():
    names = ["a/b", "../a", "a b", "A b", "a_b", "=a", "é", "è", "", ".", "x" * 300, "x" * 301]
    slugs = {slug(name) for name in names}
    assert len(slugs) == len(names)
    assert all(text.replace("-", "").isalnum() and len(text) < 50 for text in slugs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"weights": "age"}, "pass --sample-weight COLUMN"), ({"image_size": 32}, "does not apply")],
)
def test_a_setting_of_other_data_is_refused_in_a_sentence(flags, message, tmp_path):
    (path := tmp_path / "t.csv").write_text("age,y,site\n1,0,a\n2,1,b\n")
    with pytest.raises(UserError, match=message) as error:
        plan_call(data=path, label="y", domain="site", algorithm="erm", **flags)
    assert len(str(error.value)) < 250
