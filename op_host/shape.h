// The checks on mhc_res's arguments, and the shape that the kernel sees.
#pragma once

#include <ATen/core/Tensor.h>

#include "op_kernel/launch.h"

namespace mhc_res {

// Raises TypeError for a dtype that the kernel does not serve.
Dtype InferDtype(const at::Tensor& x, const at::Tensor& h_res);

// Raises ValueError for a shape, device or memory layout that the kernel does not serve. out has x's shape.
Shape InferShape(const at::Tensor& x, const at::Tensor& h_res);

} // namespace mhc_res
