"""Writes optimisers.json: the steps of erm_weight_decay.json under PyTorch's other optimisers."""

import json
from pathlib import Path

CASES = [
    {"optimizer": "sgd"},
    {"optimizer": "sgd", "momentum": 0.9, "schedule": "linear"},
    {"optimizer": "adamw"},
    {"optimizer": "adamw", "schedule": "cosine", "warmup": 2, "freeze": "layer0"},
    {"optimizer": "sgd", "clip_norm": 0.2, "freeze": "layer0"},
]


def final_layers(case, optimizer, momentum=0, schedule=None, warmup=0, clip_norm=None, freeze=None):
    import torch
    from torch.optim import lr_scheduler

    def tensor(values):
        return torch.tensor(values, dtype=torch.float64, requires_grad=True)

    first = case["initial_params"]
    layers = [
        {k: tensor(v) for k, v in one.items()}
        for one in (*first["featurizer"], first["classifier"])
    ]
    trained = [value for layer in layers[bool(freeze) :] for value in layer.values()]
    if optimizer == "sgd":
        rule = torch.optim.SGD(trained, momentum=momentum, **case["hparams"])
    else:
        rule = torch.optim.AdamW(trained, **case["hparams"])
    rest = len(case["steps"]) - warmup
    if schedule == "cosine":
        rising = lr_scheduler.LinearLR(rule, 1 / warmup, 1, warmup - 1)
        falling = lr_scheduler.CosineAnnealingLR(rule, rest)
        rates = lr_scheduler.SequentialLR(rule, [rising, falling], [warmup])
    else:
        rates = lr_scheduler.LinearLR(rule, 1, 0 if schedule else 1, rest)
    for step in case["steps"]:
        x = tensor(step["x"]).flatten(0, 1)
        for index, layer in enumerate(layers):
            x = x @ layer["kernel"] + layer["bias"]
            x = x.relu() if index < len(layers) - 2 else x
        rule.zero_grad()
        torch.nn.functional.cross_entropy(x, torch.tensor(step["y"]).flatten()).backward()
        if clip_norm:
            assert torch.nn.utils.clip_grad_norm_(trained, clip_norm) > clip_norm
        rule.step()
        rates.step()
    return [{k: v.detach().round(decimals=9).tolist() for k, v in one.items()} for one in layers]


if __name__ == "__main__":
    folder = Path(__file__).parent
    steps = json.loads((folder / "steps/erm_weight_decay.json").read_text())
    found = [{"settings": one, "layers": final_layers(steps, **one)} for one in CASES]
    (folder / "optimisers.json").write_text(json.dumps(found) + "\n")
