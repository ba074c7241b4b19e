"""What a temperature does on gas batches that had no part in any training or fit.

Give the CSV. Each batch is new in turn; or with `forward`, all those after the first four.
"""

import sys
import warnings

import pandas as pd

import datjax

warnings.filterwarnings("ignore", "These inputs lie further")
table = pd.read_csv(sys.argv[1]).drop(columns="concentration")
batches = sorted(set(table.batch))
folds = [batches[4:]] if sys.argv[2:] == ["forward"] else [[batch] for batch in batches]
shown, found = ["accuracy", "confidence", "ece", "log-loss"], {}
for fold in folds:
    study = datjax.run(table[~table.batch.isin(fold)], label="gas", domain="batch", algorithm="erm")
    final = datjax.run(from_=study, test_domain="none").model()
    calibrated = final.calibrate(study)
    for batch in fold:
        new = table[table.batch == batch]
        before, after = (model.score(new, "gas").loc[0, shown] for model in (final, calibrated))
        found[batch] = {"T": calibrated.temperature, **before, **after.add_suffix(" after")}
scores = pd.DataFrame(found).T
scores.loc["mean"] = scores.mean()
print(scores.round(3).to_string())
