"""On a machine with a GPU: runs the GPU tests and then the benchmark, from the checkout, in under eight minutes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = "tests/cuda", "--ignore=tests/cuda/test_compiled.py"  # which has no use for a GPU
TEST_SECONDS, ALL_SECONDS = 200, 460


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path("."), help="for gpu.txt, gpu.json and gpu-tests.txt"
    )
    folder, start = parser.parse_args().folder.resolve(), time.monotonic()
    sys.path.insert(0, str(ROOT / "src"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("TILESTEP_CACHE", os.path.join(tempfile.gettempdir(), f"tilestep-gpu-{os.getuid()}"))

    import torch

    from tilestep.bench import gpu

    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; without one, `pytest tests/cuda` runs the tests on Triton's interpreter")
    folder.mkdir(parents=True, exist_ok=True)
    processes = min(12, len(os.sched_getaffinity(0)))
    # `timeout` ends pytest's workers too, should a kernel hang.
    pytest = ["timeout", "-k5", str(TEST_SECONDS), sys.executable, "-m", "pytest", "-v", "--tb=short", f"-n{processes}"]
    alone = os.environ | {"OMP_NUM_THREADS": "1"}
    with open(folder / "gpu-tests.txt", "w") as log:
        status = subprocess.call([*pytest, *TESTS], cwd=ROOT, env=alone, stdout=log, stderr=subprocess.STDOUT)
    measured = gpu.run(folder, ALL_SECONDS - (time.monotonic() - start), processes)
    print(f"The tests {'FAILED' if status else 'passed'}; see {folder / 'gpu-tests.txt'}")
    return bool(status) or not measured


if __name__ == "__main__":
    sys.exit(main())
