"""`datjax run`, which also finds the experiment files in this folder by name.

python experiments/run.py table7-9 --data-dir data
"""

import sys
from pathlib import Path

from datjax.__main__ import main
from datjax.errors import UserError
from datjax.support.names import choose

EXPERIMENTS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}

if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments and not arguments[0].startswith("-") and not arguments[0].endswith(".toml"):
        try:
            arguments[0] = str(EXPERIMENTS[choose(arguments[0], EXPERIMENTS, "experiment")])
        except UserError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
    sys.argv[1:] = ["run", *arguments]
    main()
