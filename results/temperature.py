"""What a temperature does on a gas batch that had no part in any training or fit. Give the CSV."""

import sys
import warnings

import pandas as pd

import datjax

warnings.filterwarnings("ignore", "These inputs lie further")
table = pd.read_csv(sys.argv[1]).drop(columns="concentration")
shown, found = ["accuracy", "confidence", "ece", "log-loss"], {}
for batch, new in table.groupby("batch"):
    study = datjax.run(table.drop(new.index), label="gas", domain="batch", algorithm="erm")
    final = datjax.run(from_=study, test_domain="none").model()
    calibrated = final.calibrate(study)
    before, after = (model.score(new, "gas").loc[0, shown] for model in (final, calibrated))
    found[batch] = {"temperature": calibrated.temperature, **before, **after.add_suffix(" after")}
scores = pd.DataFrame(found).T
scores.loc["mean"] = scores.mean()
print(scores.round(3).to_string())
