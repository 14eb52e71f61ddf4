"""Time every feature, and print Markdown tables. `make bench` installs the peers and runs it all, in 20 minutes."""

import argparse
import os
import sys
from importlib import import_module
from pathlib import Path

PARTS = ("rounds", "cores", "rules", "features", "commands", "scale", "environments", "targets", "peers")

if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter with requirements.txt installed")
    parser.add_argument("--peer", default=Path(__file__).with_name("jax_round.py"), help="a script like jax_round.py")
    parser.add_argument("--rejax-python", default=sys.executable, help="one with requirements-rejax.txt installed")
    arguments = parser.parse_args()
    for part in arguments.parts:
        import_module(f"timings.{part}").run(arguments)
