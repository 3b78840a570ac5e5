#!/usr/bin/env bash
# bash build.sh        set up, build the AscendC extension if CANN is present, and check every op
# bash build.sh test   the same set-up, then lint, types and all tests
#
# PYTHON names the interpreter (default python3). MHC_RES_OPS_SOC names the chip (A2, A3 or 950; default: the card).
set -euo pipefail
cd "$(dirname "$0")"

mode=${1:-check}
if [[ $# -gt 1 || ! $mode =~ ^(check|test)$ ]]; then
  echo "usage: bash build.sh [test]" >&2
  exit 2
fi

TORCH=2.13.0
TRITON_ASCEND=triton-ascend==3.6.0.post4
# What triton-ascend needs; its own list would replace torch and triton. Triton 3.6's interpreter needs the older numpy.
TRITON_ASCEND_NEEDS=("numpy<2.4" attrs scipy decorator psutil pyyaml pybind11 pandas pyelftools)

has() { "$python" -c "import importlib.util, sys; sys.exit(importlib.util.find_spec('$1') is None)"; }
install() { "$python" -m pip install --quiet "$@"; }

base=${PYTHON:-python3}
python=$base
if ! has torch; then
  [[ -x .venv/bin/python ]] || "$base" -m venv .venv
  python=$PWD/.venv/bin/python
  has torch || install "torch==$TORCH" "numpy<2.4"
fi

# Only what is missing is installed: torch, torch_npu and triton stay as they are.
install "setuptools>=77"
if [[ -n ${ASCEND_HOME_PATH:-} ]]; then
  install cmake pybind11 pyyaml
  has torch_npu || install --no-deps "torch-npu==$("$python" -c "
from importlib.metadata import version; print(version('torch').partition('+')[0])").*"
  if ! has triton; then
    install "${TRITON_ASCEND_NEEDS[@]}"
    install --no-deps "$TRITON_ASCEND"
  fi
elif [[ $mode == test ]] && ! has triton; then
  install triton==3.6.0 "numpy<2.4"
fi
install --no-build-isolation --no-deps --editable .

if [[ $mode == check ]]; then
  [[ $python == "$base" ]] || echo "Installed in .venv: run 'source .venv/bin/activate' to use it."
  exec "$python" -m mhc_res_ops check
fi

TEST_TOOLS=("pytest>=8" pytest-xdist hypothesis)
install "${TEST_TOOLS[@]}" ruff mypy build "transformers>=5.17" accelerate tqdm
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
OMP_NUM_THREADS=1 "$python" -m pytest -q --numprocesses 2 --dist worksteal

# The Ascend checks need the vendor's packages at known versions, and triton-ascend cannot live beside triton.
[[ -x .venv-ascend/bin/python ]] || "$base" -m venv .venv-ascend
python=$PWD/.venv-ascend/bin/python
install "torch==$TORCH" "${TRITON_ASCEND_NEEDS[@]}" "${TEST_TOOLS[@]}" cmake "setuptools>=77"
if ! has torch_npu; then
  "$python" -m pip uninstall --quiet --yes triton # a CUDA build of torch brings it
  install --no-deps "$TRITON_ASCEND" "torch-npu==$TORCH"
fi
export TORCH_DEVICE_BACKEND_AUTOLOAD=0 OMP_NUM_THREADS=1
env -u ASCEND_HOME_PATH "$python" -m pytest -q --numprocesses 2 --dist worksteal tests/ascend
