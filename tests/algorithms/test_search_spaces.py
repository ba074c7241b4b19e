"""Defaults and search spaces, as DomainBed and the papers give them."""

from pathlib import Path

import pytest

from datjax import UserError
from datjax.algorithms import ALGORITHMS, Choice, HParams, from_penalty, hparam, record_name
from datjax.algorithms import LogUniform as LU
from datjax.algorithms import Uniform as U
from datjax.support.settings import declared

COMMON = {
    "lr": (1e-3, LU(-4.5, -2.5)),
    "weight_decay": (0.0, None),
    "batch_size": (64, LU(3, 9, 2)),
}
ANNEAL = (500, LU(0, 4))
IRM = {"irm_lambda": (100.0, LU(-1, 5)), "irm_penalty_anneal_iters": ANNEAL}
IRM |= {"estimator": ("split", None)}
IB = {"ib_lambda": (100.0, LU(-1, 5)), "ib_penalty_anneal_iters": ANNEAL}
MMD = {"mmd_gamma": (1.0, LU(-1, 1))}
ASCENT = {"clip": (True, None), "loss_clamp": (None, None), "order": ("joint", None)}
DAT = ASCENT | {"eps": (1.0, LU(-1, 2)), "alpha": (0.1, LU(-2, 1)), "norm": ("l2", None)}
PIXEL = ASCENT | {"at_eps": (1.0, Choice(0.1)), "at_alpha": (0.1, LU(-2, 1))}
PIXEL |= {"loss_clamp": (2.0, None)}
STYLE = {"style_chance": (0.5, Choice(0.25, 0.5, 1)), "places": (None, None)}
DANN = {
    "lambda": (1.0, LU(-2, 2)),
    "d_steps_per_g_step": (1, LU(0, 3, 2)),
    "grad_penalty": (0.0, LU(-2, 1)),
    "beta1": (0.5, Choice(0, 0.5)),
    "lr_g": "lr",
    "lr_d": "lr",
    "weight_decay_g": "weight_decay",
    "weight_decay_d": (0.0, LU(-6, -2)),
    "mlp_width": (256, LU(6, 10, 2)),
    "mlp_depth": (3, Choice(3, 4, 5)),
    "mlp_dropout": (0.0, Choice(0, 0.1, 0.5)),
}

EXPECTED = {
    "ERM": {},
    "IRM": IRM,
    "VREx": {"vrex_lambda": (10.0, LU(-1, 5)), "vrex_penalty_anneal_iters": ANNEAL},
    "GroupDRO": {"groupdro_eta": (0.01, LU(-3, -1))},
    "ARM": {"batch_size": (8, None), "context_width": (64, None)},
    "RSC": dict.fromkeys(["rsc_f_drop_factor", "rsc_b_drop_factor"], (1 / 3, U(0, 0.5))),
    "DANN": DANN,
    "MMD": MMD,
    "MTL": {"mtl_ema": (0.99, Choice(0.5, 0.9, 0.99, 1))},
    "MLDG": {"mldg_beta": (1.0, LU(-1, 1)), "n_meta_test": (None, None)},
    "SagNet": {"sag_w_adv": (0.1, LU(-2, 1))},
    "CORAL": MMD,
    "Mixup": {"mixup_alpha": (0.2, LU(-1, 1))},
    "WRM": {
        "wrm_gamma": (1.0, LU(-0.5, 0.5)),
        "wrm_lr": (0.03, LU(-2, -1)),
        "wrm_steps": (10, None),
    },
    "ADA": {
        "ada_gamma": (1.0, U(0.5, 1.5)),
        "ada_lr": (1.0, LU(-1, 0.5)),
        "ada_steps": (10, Choice(10)),
        "ada_interval": (100, LU(0.5, 2.5)),
        "ada_rounds": (4, LU(0.5, 2)),
        "ada_pool_mib": (1024.0, None),
    },
    "AT": {
        "eps": (0.3, LU(-1, 1)),
        "alpha": (0.075, LU(-2, 0)),
        "pgd_steps": (10, None),
        "norm": ("l2", None),
        "clip": (True, None),
    },
    "UAT": DAT,
    "DAT": DAT,
    "CDANN": DANN,
    "Fish": {"meta_lr": (0.5, Choice(0.05, 0.1, 0.5))},
    "Fishr": {
        "lambda": (1000.0, LU(1, 4)),
        "penalty_anneal_iters": (1500, U(0, 5000)),
        "ema": (0.95, U(0.9, 0.99)),
    },
    "SD": {"sd_reg": (0.1, LU(-5, -1))},
    "ANDMask": {"tau": (1.0, U(0.5, 1))},
    "EQRM": {
        "eqrm_lr": (1e-6, LU(-7, -5)),
        "eqrm_quantile": (0.75, U(0.5, 0.99)),
        "eqrm_burnin_iters": (2500, LU(2.5, 3.5)),
    },
    "IB_ERM": IB,
    "IB_IRM": IB | IRM,
    "MAT": PIXEL | {"at_delta_num": (8, U(4, 8)), "kat_alpha_step": (1.0, LU(-2, 1))},
    "LDAT": PIXEL
    | {"at_cb_rank": (8, U(4, 8)), "A_lr": (0.1, LU(-2, 1)), "B_lr": (0.1, LU(-2, 1))},
    "MixStyle": STYLE | {"mixstyle_alpha": (0.1, U(0.1, 0.4))},
    "DSU": STYLE,
    "ColourDAT": DAT | {"eps": (2.0, LU(0, 0.5)), "alpha": (0.3, LU(-1.5, 0))},
    "EnsembleUAT": DAT,
    "Auto": DAT | {"mmd_gamma": (1.0, LU(-1, 1))},
}


def test_every_algorithm_is_registered():
    assert [record_name(name) for name in ALGORITHMS] == list(EXPECTED)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_defaults_and_search(name):
    known = declared(ALGORITHMS[name].hparams)
    found = {key: about.like or (about.default, about.search) for key, about in known.items()}
    assert found == COMMON | EXPECTED[record_name(name)]
    for about in known.values():
        # A draw is truncated where the default is an int, so its type matters.
        assert type(about.parse(about.default)) is type(about.default)
        if about.search:
            about.parse_search(about.search)


def test_the_manual_names_every_algorithm_and_setting():
    manual = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text()
    for name, algorithm in ALGORITHMS.items():
        assert f"\n| `{name}` |" in manual
        assert [key for key in declared(algorithm.hparams) if f"`{key}`" not in manual] == []


def test_a_penalty_needs_the_setting_that_holds_its_weight():
    class Params(HParams):
        lambda_: float = hparam(1.0)

    assert from_penalty(Params, lambda hp, output, y: 0, weight="lambda_").hparams is Params
    with pytest.raises(UserError, match=r"Params has no setting 'weight'.*weight= and start="):
        from_penalty(Params, lambda hp, output, y: 0)
