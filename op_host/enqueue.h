#pragma once

#include <ATen/core/Tensor.h>

namespace mhc_res {

// Checks the arguments, and queues the kernel on the current stream of x's device. Does not wait for it.
at::Tensor Enqueue(const at::Tensor& x, const at::Tensor& h_res);

} // namespace mhc_res
