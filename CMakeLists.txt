# Builds the AscendC backend for the torch and torch_npu of Python_EXECUTABLE. setup.py runs this when CANN is present.
#
#   libmhc_res_kernel.so   op_kernel/, by CANN's compiler; it sees no torch header
#   _ascendc.so            op_host/, by the C++ compiler; it sees no AscendC header
cmake_minimum_required(VERSION 3.18)

set(NPU_ARCH "" CACHE STRING "dav-2201 for A2 and A3, dav-3510 for 950")
if(NOT NPU_ARCH MATCHES "^dav-(2201|3510)$")
  message(FATAL_ERROR "NPU_ARCH must be dav-2201 (A2, A3) or dav-3510 (950), got '${NPU_ARCH}'")
endif()

set(CANN "$ENV{ASCEND_HOME_PATH}")
find_package(ASC REQUIRED HINTS "${CANN}/lib64/cmake" "${CANN}/compiler/tikcpp/ascendc_kernel_cmake")
project(mhc_res_ops LANGUAGES ASC CXX)

add_library(mhc_res_kernel SHARED op_kernel/mhc_res.asc)
target_compile_options(mhc_res_kernel PRIVATE --npu-arch=${NPU_ARCH} -std=c++17 -fPIC)
target_include_directories(mhc_res_kernel PRIVATE op_kernel)
target_link_directories(mhc_res_kernel PRIVATE "${CANN}/lib64")
target_link_libraries(mhc_res_kernel PRIVATE tiling_api register platform m dl)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# torch_npu is located and never imported, so that a machine without a driver can build.
execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env TORCH_DEVICE_BACKEND_AUTOLOAD=0 "${Python_EXECUTABLE}" -c [[
import importlib.util, pybind11, torch
torch_npu = importlib.util.find_spec("torch_npu").submodule_search_locations[0]
print(torch.__path__[0], torch_npu, pybind11.get_cmake_dir(), int(torch.compiled_with_cxx11_abi()), sep=";", end="")
]]
  OUTPUT_VARIABLE answers
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} needs torch, torch_npu and pybind11")
endif()
list(POP_FRONT answers TORCH TORCH_NPU PYBIND11 CXX11_ABI)
find_package(pybind11 CONFIG REQUIRED HINTS "${PYBIND11}")

pybind11_add_module(_ascendc MODULE NO_EXTRAS op_host/binding.cpp op_host/enqueue.cpp op_host/shape.cpp)
set_target_properties(_ascendc PROPERTIES
  SUFFIX ".so"
  CXX_STANDARD 20
  UNITY_BUILD ON # nearly all the build time goes on parsing torch's headers
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN;${TORCH}/lib;${TORCH_NPU}/lib")
target_compile_definitions(_ascendc PRIVATE _GLIBCXX_USE_CXX11_ABI=${CXX11_ABI} NPU_ARCH="${NPU_ARCH}")
target_compile_options(_ascendc PRIVATE -O2 -Wall -Wextra)
target_include_directories(_ascendc PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(_ascendc SYSTEM PRIVATE
  "${TORCH}/include"
  "${TORCH}/include/torch/csrc/api/include"
  "${TORCH_NPU}/include"
  "${TORCH_NPU}/include/third_party/acl/inc")
target_link_directories(_ascendc PRIVATE "${TORCH}/lib" "${TORCH_NPU}/lib" "${CANN}/lib64")
target_link_libraries(_ascendc PRIVATE mhc_res_kernel c10 torch_cpu torch_python torch_npu ascendcl)
