"""Run each as a module, from the repository's root: python -m benchmarks.speed.training"""

import os
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]

# The benchmarks share the tests' models and faults, also with the processes that they start.
_FOLDERS = [str(REPO), str(REPO / "tests/fixtures")]
sys.path += _FOLDERS
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *_FOLDERS]))
