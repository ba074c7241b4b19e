import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "features.py"

# In PyTorch's place: 20 ms an image in float32 and 10 in bfloat16, at the better batch size.
PEER = """\
import sys
for line in sys.stdin:
    precision, batch, images = line.split()
    each = {"float32": 0.02, "bfloat16": 0.01}[precision] * (1 if batch == "16" else 3)
    print(each * int(images), flush=True)
"""


@pytest.mark.slow
def test_the_table_divides_our_time_by_the_peers_best(tmp_path):
    (tmp_path / "peer.py").write_text(PEER)
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nexec '{sys.executable}' peer.py\n")
    python.chmod(0o755)
    command = [sys.executable, SCRIPT, "--torch", python, "--images", "2", "--rounds", "1"]
    heading, _, _, _, *lines = subprocess.check_output(
        command, cwd=tmp_path, text=True
    ).splitlines()
    cells = [line.replace("×", "").split("|")[1:6] for line in lines]
    rows, chosen = {name.strip(): rest for name, *rest in cells}, heading.rstrip(".").split()[-1]
    auto = float(rows[chosen][0])
    assert ("not measured" in rows["bfloat16"][1]) == (chosen == "float32")
    for name in {"float32", chosen}:
        ours, peer, ratio, with_auto = map(float, rows[name])
        assert peer == {"float32": 20, "bfloat16": 10}[name]
        assert (ratio, with_auto) == pytest.approx((ours / peer, auto / peer), abs=0.02)
