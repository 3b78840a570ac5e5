#!/usr/bin/env bash
# bash build.sh            set up, build the AscendC extension if CANN is present, and check every op
# bash build.sh test       the same set-up, then lint, types and the tests
# bash build.sh test all   with the exhaustive tests too
#
# PYTHON names the interpreter (default python3). MHC_RES_OPS_SOC names the chip (A2, A3 or 950; default: the card).
set -euo pipefail
cd "$(dirname "$0")"

case $* in
  "" | check) mode=check ;;
  test) mode=test everything=false selection="not exhaustive and not release" ;;
  "test all") mode=test everything=true selection="not release" ;;
  *) echo "usage: bash build.sh [test [all]]" >&2 && exit 2 ;;
esac

TORCH=2.13.0
CPU_INDEX=https://download.pytorch.org/whl/cpu
NUMPY="numpy<2.4" # for Triton 3.6's interpreter
TRITON_ASCEND=triton-ascend==3.6.0.post4
# What triton-ascend needs. Its own list adds triton, whose files it would then overwrite.
TRITON_ASCEND_NEEDS=("$NUMPY" attrs scipy decorator psutil pyyaml pybind11 pandas pyelftools)

stop() { printf '%s\n' "$@" >&2 && exit 1; }
ask() { TORCH_DEVICE_BACKEND_AUTOLOAD=0 "$python" -c "$1"; } # a torch_npu that cannot load must not end the question
has() { ask "import importlib.util, sys; sys.exit(importlib.util.find_spec('$1') is None)"; }
install() { "$python" -m pip install --quiet --no-compile "$@"; } # compiling every module would double the time

use_venv() {
  [[ -x $1/bin/python ]] || "$base" -m venv "$1"
  python=$PWD/$1/bin/python
}

# PyPI's torch is a CUDA build, which torch_npu refuses. pip's own sources come first: they may be a mirror.
install_cpu_torch() {
  install "torch==$TORCH+cpu" 2>/dev/null || install "torch==$TORCH+cpu" --index-url "$CPU_INDEX" ||
    stop "torch_npu needs the CPU build of torch, and pip could not get it." \
      "Download the torch-$TORCH+cpu wheel for this Python and machine from $CPU_INDEX/torch/, then run:" \
      "  $python -m pip install torch-$TORCH+cpu-*.whl"
}

set_up_for_ascend() {
  local facts version gpu
  facts=$(ask "import torch; print(torch.__version__.partition('+')[0], torch.version.cuda or torch.version.hip or '')")
  read -r version gpu <<<"$facts"
  [[ -z $gpu ]] || stop "CANN is present, but torch $version is a GPU build, which torch_npu refuses. Run:" \
    "  $python -m pip uninstall -y torch triton" \
    "  $python -m pip install torch==$version+cpu --index-url $CPU_INDEX"
  install cmake pybind11 pyyaml
  has torch_npu || install --no-deps "torch-npu==$version.*"
  if ! has triton; then
    install "${TRITON_ASCEND_NEEDS[@]}"
    install --no-deps "$TRITON_ASCEND"
  fi
}

# The Ascend tests need the vendor's packages at known versions, and triton-ascend cannot live beside triton.
set_up_ascend_tests() {
  use_venv .venv-ascend
  install_cpu_torch
  install "${TRITON_ASCEND_NEEDS[@]}" --requirement tests/ascend/requirements.txt
  install --no-deps "$TRITON_ASCEND" "torch-npu==$TORCH"
}

base=${PYTHON:-python3}
python=$base
cann=${ASCEND_HOME_PATH:-}
if [[ $mode == test ]]; then
  set_up_ascend_tests & # pip keeps only one core busy
  trap wait EXIT
fi

# Only what is missing is installed: torch, torch_npu and triton stay as they are.
if ! has torch; then
  use_venv .venv
  if ! has torch; then
    if [[ $cann ]]; then install_cpu_torch; else install "torch==$TORCH" "$NUMPY"; fi
  fi
fi
ask "import sys, torch; sys.exit(torch.__version__ < '2.9')" ||
  stop "mhc_res_ops needs torch 2.9 or later. Upgrade it, or set PYTHON to an interpreter without torch to get a .venv."
if [[ $cann ]]; then
  set_up_for_ascend
elif [[ $mode == test ]] && ! has triton; then
  install triton==3.6.0 "$NUMPY"
fi
install "setuptools>=77"
install --no-build-isolation --no-deps --editable .
[[ -z $cann ]] || has mhc_res_ops._ascendc || stop "The AscendC extension was not built. To see why, run:" \
  "  $python -m pip install --verbose --no-build-isolation --no-deps --editable ."

if [[ $mode == check ]]; then
  [[ $python == "$base" ]] || echo "Installed in .venv: run 'source .venv/bin/activate' to use it."
  problem=${cann:+$(ask "from mhc_res_ops.backends import triton_problem; print(triton_problem('npu') or '')")}
  [[ $problem ]] || exec "$python" -m mhc_res_ops check
  "$python" -m mhc_res_ops check --op mhc_res
  printf '\nOnly mhc_res works so far. For the other ops, %s\n' "$problem"
  exit
fi

run_tests() { OMP_NUM_THREADS=1 "$python" -m pytest -q --numprocesses 2 --dist worksteal -m "$selection" "$@"; }

export TRITON_DISABLE_LINE_INFO=1 # only profilers read it, and it slows the compilers
install --requirement tests/requirements.txt
wait $!
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
run_tests tests
if $everything; then
  run_tests tests/nvidia
  # Megatron-Core has no wheel for a Python before 3.12, and what the tests use of it is plain Python.
  [[ -d .venv-stacks/nemo_automodel ]] || install --no-deps --only-binary :all: --python-version 3.12 --ignore-requires-python \
    --target .venv-stacks --requirement tests/stacks/requirements.txt
  PYTHONPATH=.venv-stacks run_tests tests/stacks --numprocesses 0 -p no:huggingface_hub # its plugin is newer than theirs
fi

use_venv .venv-ascend
unset ASCEND_HOME_PATH
export TORCH_DEVICE_BACKEND_AUTOLOAD=0
run_tests tests/ascend
run_tests tests/kernels
