"""How often drift is found, rightly and wrongly. Give a table, its label, its domain and any
columns to ignore.

The model trains on 70% of each domain, and every batch is of one domain's other rows.
"""

import sys
from collections import defaultdict

import numpy as np
import pandas as pd

import datjax

path, label, domain, *ignored = sys.argv[1:]
table = pd.read_csv(path).drop(columns=ignored)
if label == "num":  # of the heart table: any disease
    table[label] = table[label] > 0
columns = table.columns.drop([label, domain])
numeric = table[columns].select_dtypes("number").columns
random = np.random.default_rng(0)
SIZES, REPEATS = (1, 5, 20, 1000), 10  # a batch is at most all that there is


def trained(rows: pd.DataFrame) -> datjax.Model:
    """The weights have no part in drift."""
    return datjax.fit(rows[columns], rows[label], rows[domain], "erm", steps=1)


def drifted(model: datjax.Model, rows: pd.DataFrame) -> list[str]:
    found = model.drift(rows)
    return found.column[found.drifted].tolist()


def drawn(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    return rows.sample(min(size, len(rows)), random_state=random)


known = table.groupby(domain).sample(frac=0.7, random_state=0)
model, alarms = trained(known), defaultdict(lambda: defaultdict(list))
for _, rows in table.drop(known.index).groupby(domain):
    for size in SIZES:
        for _ in range(REPEATS):
            start = random.integers(max(1, len(rows) - size + 1))
            one_class = rows[rows[label] == random.choice(rows[label].unique())]
            batches = {"random rows": drawn(rows, size), "one class": drawn(one_class, size)}
            batches["consecutive rows"] = rows[start : start + size]
            for name, batch in batches.items():
                alarms[name][size].append(bool(drifted(model, batch)))
        for column in columns[:: 1 + len(columns) // 15]:
            batch = drawn(rows, size)
            faults = {"an empty column": np.nan} if batch[column].notna().any() else {}
            if column in numeric and batch[column].abs().sum():
                faults["a column × 365"] = 365 * batch[column]
            for name, values in faults.items():
                alarms[name][size].append(
                    column in drifted(model, batch.assign(**{column: values}))
                )
print("Alarms, by rows in the batch")
print(pd.DataFrame(alarms).T.map(lambda found: f"{sum(found)}/{len(found)}").to_string())

print("Each domain, for a model of the others")
for name, rows in table.groupby(domain):
    print(name, drifted(trained(table.drop(rows.index)), rows))
