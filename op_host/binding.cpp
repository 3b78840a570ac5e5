// The extension module mhc_res_ops._ascendc. The torch.library op and its gradients are registered in Python.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "op_host/enqueue.h"

PYBIND11_MODULE(_ascendc, module) {
  module.attr("architecture") = NPU_ARCH; // the kernel runs on no other
  // wrap_pybind_function turns torch's C++ errors into ValueError, TypeError and RuntimeError.
  module.def("mhc_res", torch::wrap_pybind_function(mhc_res::Enqueue), pybind11::arg("x"), pybind11::arg("h_res"),
             "out[b*N + t] = sum_r h_res[r, t] * x[b*N + r], for a contiguous x of [B*N, S, D] on an NPU.");
}
