"""The time of a step with 8 of 400 domains, beside that with 8 domains in all.

python benchmarks/many_domains.py [ALGORITHM...]

Both have 16,000 made-up rows of 64 numbers. A time is the median of the engine's own `step_time`
over the windows after the first two, so it includes drawing the domains and the rows.
"""

import sys

import numpy as np

import datjax
from datjax.study.store.records import RECORDS, json_lines

ROWS, STEPS = 16_000, 3000


def milliseconds(algorithm: str, domains: int) -> float:
    x = np.random.default_rng(0).normal(size=(ROWS, 64)).astype(np.float32)
    data = x, x[:, 0] > 0, np.arange(ROWS) % domains
    settings = {"steps": STEPS, "eval_every": STEPS // 10, "domains_per_step": 8, "model": "mlp"}
    study = datjax.run(data, algorithm=algorithm, test_domain="none", **settings)
    (folder,) = study.runs().folder
    found = json_lines(study.folder / folder / RECORDS)
    return 1000 * float(np.median([record["step_time"] for record in found][2:]))


if __name__ == "__main__":
    print("| Algorithm | 8 domains, ms | 8 of 400, ms | Ratio |\n|---|---|---|---|")
    for name in sys.argv[1:] or ["dat"]:
        few, many = milliseconds(name, 8), milliseconds(name, 400)
        print(f"| `{name}` | {few:.2f} | {many:.2f} | {many / few:.2f} |")
