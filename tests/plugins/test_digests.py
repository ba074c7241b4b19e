import hashlib
import os
import subprocess
import sys
import types

import pytest

from datjax.objectives import cross_entropy
from datjax.support.plugins.digests import digest
from datjax.training.model_spec import as_object

CELL = """
import functools
import jax, jax.numpy as jnp, numpy as np, optax
from flax import linen as nn, nnx
from datjax.algorithms import HParams, LogUniform, from_penalty, hparam

SCALE, UNUSED = 2.0, 1
TABLE, KINDS = np.array([1.0, 3.0]), {"a", "b", "c"}
SCHEDULE = optax.linear_schedule(0.0, 1.0, 50)

class Params(HParams):
    weight: float = hparam(1.0, LogUniform(-1, 2))

    @property
    def half(self):
        return self.weight / 2

@jax.jit
def helper(z, power=2):
    return sum([SCALE * z**power for _ in KINDS])

@jax.custom_vjp
def reverse(z):
    return z
reverse.defvjp(lambda z: (z, None), lambda _, g: (-g,))

def even(n):
    return n == 0 or not even(n - 1)

def make(shift):
    def penalty(hp, output, y, *, floor):
        rows = jax.vmap(helper, in_axes=0)(reverse(output.logits))
        return rows.mean() + shift + floor + TABLE[even(2)] + SCHEDULE(3)
    return functools.partial(penalty, floor=0.25)

class Block(nn.Module):
    def __call__(self, x):
        return nn.relu(x)

class Net(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x, train):
        return nn.remat(Block)()(nn.Dense(self.width)(x))

class Other(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.drop = nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.linear(x))

ALL = [from_penalty(Params, make(0.5)), Net, Net(width=16), Other, Other(nnx.Rngs(7))]
"""


def digests(source):
    module = types.ModuleType("cell")
    exec(compile(source, f"cell-{len(source)}", "exec"), vars(module))
    return [as_object(value).digest for value in module.ALL]


def test_each_edit_changes_the_objects_that_it_reaches_and_no_others():
    before = digests(CELL)
    for old, new, reached in [
        ("import functools", "# a comment\n\n\nimport functools", []),
        ("2.0, 1\n", "2.0, 5\n", []),
        ("2.0, 1\n", "3.0, 1\n", [0]),
        ("1.0, 3.0", "1.0, 4.0", [0]),
        ('"c"}', '"c", "d"}', [0]),
        ("1.0, 50", "1.0, 60", [0]),
        ("hparam(1.0", "hparam(9.0", [0]),
        ("(-1, 2)", "(-1, 3)", [0]),
        ("weight / 2", "weight / 3", [0]),
        ("power=2", "power=4", [0]),
        ("SCALE * z", "SCALE + z", [0]),
        ("(-g,)", "(g,)", [0]),
        ("n - 1", "n - 2", [0]),
        ("rows.mean", "rows.sum", [0]),
        ("floor=0.25", "floor=0.5", [0]),
        ("make(0.5)", "make(1.5)", [0]),
        ("nn.relu", "nn.gelu", [1, 2]),
        ("width=16", "width=32", [2]),
        ("Dropout(0.1", "Dropout(0.2", [3, 4]),
        ("Rngs(7)", "Rngs(8)", [4]),
    ]:
        after = digests(CELL.replace(old, new))
        assert [i for i in range(len(before)) if before[i] != after[i]] == reached, new


@pytest.mark.slow
def test_another_process_finds_the_same_even_after_using_them():
    used = (
        "helper(jnp.ones(2)); Net().init(jax.random.key(0), jnp.ones((1, 3)), False)\n"
        "import copy; copy.deepcopy(Params()); from datjax.training.model_spec import as_object\n"
        "print(*(as_object(value).digest for value in ALL))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1234"}
    printed = subprocess.check_output([sys.executable, "-c", CELL + used], env=environment)
    assert printed.decode().split() == digests(CELL)


@pytest.mark.parametrize(
    "source",
    [
        "import own_terms\nALL = [lambda: own_terms.weight()]",
        "import own_terms\nALL = [lambda name: getattr(own_terms, name)]",
        "def f():\n    from own_terms import weight\n    return weight()\nALL = [f]",
    ],
)
def test_a_users_module_counts_by_its_content(source, tmp_path, monkeypatch):
    (tmp_path / "own_terms.py").write_text("WEIGHT = 1\ndef weight():\n    return WEIGHT")
    monkeypatch.syspath_prepend(tmp_path)
    before = digests(source)
    assert digests(source) == before
    sys.modules["own_terms"].WEIGHT = 1000
    after = digests(source)
    del sys.modules["own_terms"]
    assert after != before


def test_a_moved_function_keeps_the_hash_that_stored_studies_have():
    """A library's function counts by its name alone."""
    parts = [repr("datjax.losses.cross_entropy")]
    assert digest(cross_entropy) == hashlib.sha256(repr(parts).encode()).hexdigest()
