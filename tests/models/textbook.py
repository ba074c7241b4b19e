"""A ResNet as the paper describes it, with no rearrangement, on the variables of the real one."""

import flax.linen as nn
import jax.numpy as jnp
from jax import lax


def conv(x, kernel, stride=1):
    pad = [(len(kernel) // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), pad, dimension_numbers=layout)


def max_pool(x):
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))


def resnet(params, stats, x, live):
    def norm(x, name, params, stats):
        mean, var = stats[name]["mean"], stats[name]["var"]
        if live:
            mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
        return (x - mean) / jnp.sqrt(var + 1e-5) * params[name]["scale"] + params[name]["bias"]

    def block(x, p, s, stride):
        if "conv3" in p:
            y = nn.relu(norm(conv(x, p["conv1"]["kernel"]), "bn1", p, s))
            y = nn.relu(norm(conv(y, p["conv2"]["kernel"], stride), "bn2", p, s))
            y = norm(conv(y, p["conv3"]["kernel"]), "bn3", p, s)
        else:
            y = nn.relu(norm(conv(x, p["conv1"]["kernel"], stride), "bn1", p, s))
            y = norm(conv(y, p["conv2"]["kernel"]), "bn2", p, s)
        if "downsample.0" in p:
            x = norm(conv(x, p["downsample.0"]["kernel"], stride), "downsample.1", p, s)
        return nn.relu(x + y)

    x = max_pool(nn.relu(norm(conv(x, params["conv1"]["kernel"], 2), "bn1", params, stats)))
    for name in sorted(name for name in params if name.startswith("layer")):
        stride = 2 if name in ("layer2.0", "layer3.0", "layer4.0") else 1
        x = block(x, params[name], stats[name], stride)
    return x.mean((1, 2))
