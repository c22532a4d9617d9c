"""Run the suite: python -m benchmarks [--slow] [--report] [pytest's arguments]."""

import argparse
import os
import subprocess
import sys
from pathlib import Path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--peers", action="store_true", help="fail unless the optional peers load")
    parser.add_argument("--report", action="store_true", help="then publish it in the docs")
    options, rest = parser.parse_known_args()
    # These would hold OpenBLAS to older kernels, and slow the peers unfairly.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    if options.peers:
        subprocess.run([sys.executable, "-c", "import himalaya, sklearnex"], check=True)
    suite = [
        "-o",
        "addopts=",
        "-o",
        "filterwarnings=",
        "--benchmark-quiet",
        str(Path(__file__).parent),
    ]
    status = subprocess.run([sys.executable, "-m", "pytest", *suite, *rest], check=False).returncode
    if options.report and not status:
        from benchmarks import report

        report.publish()
    return status


sys.exit(main())
