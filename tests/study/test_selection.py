import json
import random
from pathlib import Path

import pytest

from datjax.study.results.domainbed import read_results
from datjax.study.results.selection import select
from tests.reporting.studies import Builder, dataset
from tests.studies import chosen_runs

REFERENCE = Path(__file__).parents[1] / "reference" / "selection"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
RULES = ("training-domain", "leave-one-out", "oracle")


def choices(study, rule):
    return {
        (run.method, run.test_envs, run.trial): (run.draw, one.record["step"], one.validation)
        for one in select(study, rule)
        for run in [one.result.run]
    }


@pytest.mark.parametrize("rule", RULES)
def test_chooses_as_domainbed_does_even_in_ties(rule):
    found = {
        (run.method.upper(), *run.test_envs, run.trial, run.draw, one.validation, one.score)
        for one in select(read_results(REFERENCE / "results.jsonl"), rule)
        for run in [one.result.run]
    }
    assert found == {tuple(one.values()) for one in EXPECTED[rule.replace("-", "_")]["chosen"]}


@pytest.mark.parametrize("seed", range(10))
def test_ignores_the_order_of_records_and_of_runs(tmp_path, seed):
    shuffle = random.Random(seed).shuffle
    lines = (REFERENCE / "results.jsonl").read_text().splitlines()
    shuffle(lines)
    (tmp_path / "results.jsonl").write_text("\n".join(lines))
    original, shuffled = (read_results(path / "results.jsonl") for path in (REFERENCE, tmp_path))
    shuffle(shuffled.results)
    for rule in (*RULES, "last"):
        assert choices(shuffled, rule) == choices(original, rule) != {}


@pytest.mark.parametrize("rule", (*RULES, "last"))
def test_only_the_oracle_sees_the_test_domain(rule):
    study, draw = read_results(REFERENCE / "results.jsonl"), random.Random(0).random
    before = choices(study, rule)
    for result in study.results:
        for record in result.records:
            for env in {0} & set(result.run.test_envs):
                record |= {f"env{env}_in_acc": draw(), f"env{env}_out_acc": draw()}
    after = choices(study, rule)
    unchanged = [after[key] == before[key] for key in before if key[1] == (0,)]
    assert unchanged == [rule != "oracle"] * 4


@pytest.mark.parametrize(
    ("rule", "draw", "step", "score"),
    [
        ("training-domain", 0, 0, 0.1),
        ("ood-validation", 1, 0, 0.3),
        ("oracle", 1, 100, 0.4),
        ("last", 0, 100, 0.2),
    ],
)
def test_each_rule_looks_at_its_own_domains(tmp_path, rule, draw, step, score):
    study = Builder(tmp_path)
    study.add("erm", (2,), [90, 50, 10], [80, 60, 20], val_envs=(1,))
    study.add("erm", (2,), [70, 75, 30], [60, 65, 40], val_envs=(1,), draw=1)
    study.add("erm", (2,), [99, 99, 99], val_envs=(1,), draw=2, status="diverged")
    study.add("erm", (2,), [99, 99, 99], val_envs=(1,), draw=3, status="interrupted")
    (chosen,) = chosen_runs(study.write(), rule)
    assert (chosen.result.run.draw, chosen.record["step"], chosen.score) == (draw, step, score)


@pytest.mark.parametrize("undefined", [None, float("nan")])
def test_an_undefined_score_is_left_out_of_the_mean(tmp_path, undefined):
    study = Builder(tmp_path, toy=dataset(metric="auroc"))
    checkpoints = [undefined, undefined, 10], [60, 70, 20], [undefined, 80, 30]
    study.add("erm", (2,), *checkpoints, key="auroc")
    (chosen,) = chosen_runs(study.write())
    assert (chosen.validation, chosen.score) == (0.8, 0.3)
