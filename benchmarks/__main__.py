"""Time every public function beside its peers, each in a process of its own."""

import argparse
import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import sokolstat as ss
from benchmarks import cases, tables  # noqa: F401  (importing the cases registers them)
from benchmarks.jobs import CASES
from benchmarks.measure import measure

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases that match this")
    parser.add_argument("--direct", action="store_true", help="skip frames, jit, vmap and grad")
    parser.add_argument("--write", action="store_true", help="put the rows into the manual")
    parser.add_argument("--case", help="time this case here, and print JSON")
    options = parser.parse_args()
    if options.case:
        ss.enable_x64()
        warnings.simplefilter("ignore")  # the peers', about convergence
        print(json.dumps(measure(options.case, options.direct)))
        return

    rows, failed = [], []
    for name in filter(re.compile(options.pattern).search, CASES):
        command = [
            sys.executable,
            "-m",
            "benchmarks",
            "--case",
            name,
            *["--direct"] * options.direct,
        ]
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if run.returncode:
            failed.append(name)
            continue
        rows += (found := json.loads(run.stdout.splitlines()[-1]))
        print(*tables.ratios(found).splitlines()[2:], sep="\n", flush=True)
    print(f"\n{tables.ways(rows)}")
    if options.write:
        PAGE.write_text(tables.merged(PAGE.read_text(), rows, list(CASES)))
    sys.exit(f"These cases failed: {failed}" if failed else 0)


main()
