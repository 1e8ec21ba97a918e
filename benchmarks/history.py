"""asv over this repository's commits.

    python -m benchmarks.history dashboard RANGE   benchmark a range such as main~10..main, and build the dashboard
    python -m benchmarks.history compare BRANCH    compare a branch with main; exits with 1 on a regression
    python -m benchmarks.history serve             show the saved results at http://127.0.0.1:8080

Further arguments, such as --bench Epoch, go to asv.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from . import common

ROOT = Path(__file__).parents[1]


def _asv(*arguments: str, **environment: str) -> int:
    return subprocess.call([sys.executable, "-m", "asv", *arguments], cwd=ROOT, env=os.environ | environment)


def _configuration() -> Path:
    """asv.conf.json, and on a machine with a GPU a copy that also installs the CUDA packages."""
    if not common.can_time("cuda"):
        return ROOT / "asv.conf.json"
    try:
        generation = version("cuda-bindings").split(".")[0]
    except PackageNotFoundError:
        generation = "12"
    settings = json.loads((ROOT / "asv.conf.json").read_text())
    settings["install_command"] = [f"in-dir={{env_dir}} python -m pip install {{wheel_file}}[cuda{generation}]"]
    (ROOT / ".asv.cuda.json").write_text(json.dumps(settings))
    return ROOT / ".asv.cuda.json"


def record_checkout(machine: str, benchmarks: str) -> Path:
    """Run some benchmarks in this environment, which needs no network, and save the results as those of HEAD."""
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    _asv("machine", "--yes", f"--machine={machine}", f"--os={platform.system()}", f"--cpu={common.hardware()}")
    options = ["--python=same", f"--machine={machine}", f"--set-commit-hash={commit}", f"--bench={benchmarks}"]
    if _asv("run", *options, ASV_PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path])):  # not an installed fastlogit
        raise RuntimeError("a benchmark failed")
    # asv names such an environment by its interpreter's path, which has no place in shared results.
    (draft,) = (ROOT / "benchmarks" / "results" / machine).glob(f"{commit[:8]}-existing-*.json")
    results, python = json.loads(draft.read_text()), "{}.{}".format(*sys.version_info)
    results["python"] = results["params"]["python"] = python
    results["env_name"] = f"checkout-py{python}"
    draft.unlink()
    (saved := draft.with_name(f"{commit[:8]}-{results['env_name']}.json")).write_text(json.dumps(results))
    return saved


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["dashboard", "compare", "serve"])
    parser.add_argument("commits", nargs="?", default="HEAD")
    arguments, rest = parser.parse_known_args()
    if arguments.action == "serve":  # `asv preview` would listen on every interface
        server = [sys.executable, "-m", "http.server", "8080", "-b", "127.0.0.1", "-d", str(ROOT / ".asv/html")]
        return _asv("publish") or subprocess.call(server)
    _asv("machine", "--yes")
    rest += ["--config", str(_configuration())]
    if arguments.action == "compare":
        return _asv("continuous", "--factor=1.25", "main", arguments.commits, *rest)
    status = _asv("run", "--skip-existing-successful", arguments.commits, *rest)
    return _asv("publish") or status


if __name__ == "__main__":
    sys.exit(main())
