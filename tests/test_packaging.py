import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_source_file_and_nothing_at_the_top_level(tmp_path):
    for name in ("fastlogit", "backends"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if name.endswith(".py")}
    sources = {
        path.relative_to(ROOT).as_posix() for name in ("fastlogit", "backends") for path in (ROOT / name).rglob("*.py")
    }
    assert shipped == {name if name.startswith("fastlogit/") else f"fastlogit/{name}" for name in sources}


def test_backends_refuses_a_second_name():
    done = subprocess.run([sys.executable, "-c", "import backends"], cwd=ROOT, capture_output=True, text=True)
    assert "import this package as fastlogit.backends" in done.stderr
