"""Measures the peak memory of one default fit on a million rows with a 900-level category."""

import resource
import time

import numpy as np
import pandas as pd
import workloads
from sklearn.metrics import roc_auc_score

import datjax

ROWS, LEVELS = 1_000_000, 900

if __name__ == "__main__":
    random = np.random.default_rng(0)
    shops, effects = random.integers(LEVELS, size=ROWS), random.normal(size=LEVELS)
    x = pd.DataFrame(random.normal(size=(ROWS, 8)), columns=list("abcdefgh"))
    x["shop"] = pd.Series(shops).map("shop {}".format)
    risk = x["a"].to_numpy() + effects[shops]
    y = risk + random.logistic(size=ROWS) > 0
    model = datjax.fit(x[10_000:], y[10_000:], np.arange(10_000, ROWS) % 4)
    ours = roc_auc_score(y[:10_000], model.predict_proba(x[:10_000])[:, 1])
    peak = workloads.peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    print(
        f"{peak / 1e9:.2f} GB and {time.process_time():.0f} processor seconds, the table included"
    )
    print(f"AUROC {ours:.3f}, where the true risks give {roc_auc_score(y, risk):.3f}")
