#!/bin/bash
# Stands in for CANN's compiler: g++ with the host model's headers.  usage: compile_asc.sh SOURCE.asc [g++ options]
# g++ cannot parse kernel<<<...>>>(...), so that is respelt as a call. The source is otherwise compiled as it is.
set -euo pipefail
source=$1
shift
options=()
for option in "$@"; do
  case $option in
    --npu-arch=*) echo "host model: compiling for ${option#*=}" ;;
    *) options+=("$option") ;;
  esac
done
{
  echo "#line 1 \"$source\""
  sed -E 's/(\w+)<<<(.*)>>>/host_model::Chevrons(\1, \2)/' "$source"
} | g++ -x c++ - -std=c++17 -I"$(dirname "$source")" -I"$(dirname "$0")" "${options[@]}"
