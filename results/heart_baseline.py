"""scikit-learn's logistic regression on the splits of heart.tar.xz. Give the path of the CSV."""

import sys

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from datjax.data.options import DataOptions
from datjax.data.sources import find_source
from datjax.data.splits import split_domains

options = DataOptions(label="num", negative=("0",), domain="dataset", ignore=("id",))
data = find_source(sys.argv[1], options).load(options, 0)
x = pd.read_csv(sys.argv[1]).drop(columns=["id", "dataset", "num"])
model = make_pipeline(
    make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    ),
    LogisticRegression(max_iter=1000),
)

scores = np.zeros((3, len(data.domains)))
for trial, test in np.ndindex(scores.shape):
    rows = [split_domains(data, 0.2, trial)[env].in_rows for env in range(len(data.domains))]
    tested, trained = rows.pop(test), np.concatenate(rows)
    model.fit(x.iloc[trained], data.y[trained])
    scores[trial, test] = 100 * roc_auc_score(
        data.y[tested], model.decision_function(x.iloc[tested])
    )
for name, column in zip([*data.domains, "average"], [*scores.T, scores.mean(axis=1)], strict=True):
    print(f"{name}: {column.mean():.1f} ± {column.std() / len(column) ** 0.5:.1f}")
