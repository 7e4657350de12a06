"""The import rules can fail."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_naming_onnxruntimes_wrapper_outside_the_runtime_package_breaks_a_rule(tmp_path):
    for package in ("pipeline/quantline", "transformers/quantline_transformers"):
        without_caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / package, tmp_path / Path(package).name, ignore=without_caches)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "quantline/search/shortcut.py").write_text("import quantline.runtime.onnxruntime\n")
    result = subprocess.run(
        [Path(sys.executable).with_name("lint-imports"), "--no-cache"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "quantline.search.shortcut -> quantline.runtime.onnxruntime" in result.stdout
    assert ", 1 broken" in result.stdout
