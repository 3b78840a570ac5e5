"""The package runs once installed outside the checkout."""

import shutil
import subprocess

import pytest

from support import ROOT, python

PURE = {"ASCEND_HOME_PATH": ""}  # tests/ascend/test_build.py covers the build with CANN


@pytest.fixture
def repository(tmp_path):
    """A git repository with the files that a clone would have."""
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__py*"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]:
        subprocess.run(["git", "-C", clone, *command], check=True, capture_output=True)
    return clone


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_installed_package_runs(route, repository, tmp_path):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":  # built from the sdist, so that is checked too
        built = python("-m", "build", "--no-isolation", "--outdir", tmp_path, repository, **PURE)
        assert built.returncode == 0, built.stdout + built.stderr
        (source,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    installed = python("-m", "pip", "install", *offline, "--target", site, source, **PURE)
    assert installed.returncode == 0, installed.stderr

    def modules(root):
        return {path.relative_to(root) for path in root.rglob("*.py")}

    assert modules(site) == modules(ROOT / "python")
    (metadata,) = site.glob("*.dist-info/METADATA")
    needs = [line.partition(" ")[2] for line in metadata.read_text().splitlines() if line.startswith("Requires-Dist")]
    assert needs == ["torch>=2.9", 'transformers>=5.10; extra == "transformers"']
    program = f"import mhc_res_ops.__main__ as m; assert m.__file__.startswith({str(site)!r}); exit(m.main())"
    done = python("-c", program, "check", "--op", "mhc_res", PYTHONPATH=str(site))
    assert done.returncode == 0, done.stdout + done.stderr
