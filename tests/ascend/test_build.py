"""The real setup.py and CMakeLists.txt, without CANN and with a stand-in for it whose compiler is g++."""

import sysconfig
import tarfile
import zipfile

import pytest

from ascend.native import plant
from ascend.stand_in import build, cann_environment, copy_project, plain_environment, shared_folder

NATIVE_FILES = {f"_ascendc{sysconfig.get_config_var('EXT_SUFFIX')}", "libmhc_res_kernel.so"}
# An isolated build has setuptools and nothing else.
ISOLATED = "import sys; sys.modules.update(torch=None, torch_npu=None, pybind11=None, cmake=None)"


@pytest.fixture
def project(tmp_path):
    return copy_project(tmp_path)


@pytest.fixture
def cann(tmp_path_factory):
    return cann_environment(shared_folder(tmp_path_factory))


def built(project, kind, environment, prelude=""):
    result = build(project, kind, environment, prelude)
    assert result.returncode == 0, result.stdout
    (archive,) = (project / "dist").iterdir()
    return archive


def failure(project, kind, environment, prelude=""):
    result = build(project, kind, environment, prelude)
    assert result.returncode != 0, result.stdout
    assert not list(project.glob("dist/*.whl"))
    return result.stdout


def files_under(root, pattern):
    return {str(path.relative_to(root)) for path in root.glob(pattern) if path.is_file()}


def assert_holds_the_package_and(wheel, project, extras):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == files_under(project / "python", "mhc_res_ops/**/*") | {f"mhc_res_ops/{name}" for name in extras}


def test_without_cann_the_wheel_is_pure_python(project):
    wheel = built(project, "wheel", plain_environment(), ISOLATED)
    assert wheel.name.endswith("-py3-none-any.whl")
    assert_holds_the_package_and(wheel, project, [])


def test_with_cann_the_wheel_gains_the_two_libraries(project, cann):
    for source in project.glob("op_host/*.cpp"):  # slow to compile, and the editable build has the real ones
        source.write_text("")
    wheel = built(project, "wheel", cann | {"MHC_RES_OPS_SOC": "A2"})
    assert not wheel.name.endswith("-any.whl")
    assert_holds_the_package_and(wheel, project, NATIVE_FILES)


def test_sdist_holds_the_cpp_sources(project):
    sources = files_under(project, "op_*/*") | {"CMakeLists.txt", "setup.py"}
    with tarfile.open(built(project, "sdist", plain_environment(), ISOLATED)) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    assert "op_kernel/mhc_res.asc" in sources
    assert sources <= shipped


@pytest.mark.parametrize(
    ("variables", "arch"),
    [
        pytest.param({"STAND_IN_SOC": "Ascend910_9382"}, "dav-2201", marks=pytest.mark.exhaustive),
        ({"STAND_IN_SOC": "Ascend950PR_9579"}, "dav-3510"),
        pytest.param({"MHC_RES_OPS_SOC": "950"}, "dav-3510", marks=pytest.mark.exhaustive),
        pytest.param({"STAND_IN_NO_CARD": "1", "MHC_RES_OPS_SOC": "a3"}, "dav-2201", marks=pytest.mark.exhaustive),
    ],
)
def test_kernel_is_compiled_for_the_card_and_a_failure_is_an_error(project, cann, variables, arch):
    plant(project / "op_kernel/mhc_res.asc", "namespace mhc_res {", "#error planted\nnamespace mhc_res {")
    log = failure(project, "editable", cann | variables)
    assert f"compiling for {arch}" in log
    assert "#error planted" in log
    assert "The AscendC extension failed to build" in log


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STAND_IN_NO_CARD": "1"}, "found no card. To build without one, set MHC_RES_OPS_SOC"),
        ({"MHC_RES_OPS_SOC": "Ascend910B"}, "not for 'Ascend910B'. MHC_RES_OPS_SOC can be A2, A3 or 950"),
        ({"MHC_RES_OPS_SOC": "Ascend310P3"}, "not for 'Ascend310P3'"),
    ],
)
def test_missing_or_unsupported_card_is_an_error(project, cann, variables, message):
    assert message in failure(project, "wheel", cann | variables)


def test_isolated_build_with_cann_leaves_the_extension_out(project, cann):
    result = build(project, "wheel", cann | {"STAND_IN_NO_CARD": "1"}, ISOLATED)
    assert "leaves the AscendC extension out. `bash build.sh` builds it" in result.stdout
    (wheel,) = project.glob("dist/*-py3-none-any.whl")
    assert_holds_the_package_and(wheel, project, [])
