#include "op_host/shape.h"

#include <acl/acl_base.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>

namespace mhc_res {
namespace {

// torch_npu can keep a tensor in a blocked format, such as FRACTAL_NZ, which its strides do not describe.
void CheckStorageFormat(const char* name, const at::Tensor& tensor) {
  const int64_t format = at_npu::native::get_npu_format(tensor);
  TORCH_CHECK_VALUE(
      format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC || format == ACL_FORMAT_NCDHW,
      name, " must be stored in the ND format, got NPU format ", format, "; convert it with torch_npu.npu_format_cast(",
      name, ", ", static_cast<int>(ACL_FORMAT_ND), ")");
}

} // namespace

Dtype InferDtype(const at::Tensor& x, const at::Tensor& h_res) {
  const at::ScalarType type = x.scalar_type();
  TORCH_CHECK_TYPE(type == at::kFloat || type == at::kHalf || type == at::kBFloat16,
                   "x must be float32, float16 or bfloat16, got ", type);
  TORCH_CHECK_TYPE(h_res.scalar_type() == at::kFloat || h_res.scalar_type() == type,
                   "h_res must be float32 or have x's dtype (", type, "), got ", h_res.scalar_type());
  return type == at::kFloat ? Dtype::kFloat32 : type == at::kHalf ? Dtype::kFloat16 : Dtype::kBfloat16;
}

Shape InferShape(const at::Tensor& x, const at::Tensor& h_res) {
  TORCH_CHECK_VALUE(x.is_privateuseone(), "x must be on an NPU, got ", x.device());
  TORCH_CHECK_VALUE(h_res.device() == x.device(), "h_res must be on x's device (", x.device(), "), got ",
                    h_res.device());
  TORCH_CHECK_VALUE(x.dim() == 3, "x must be [B*N, S, D], got ", x.sizes());
  TORCH_CHECK_VALUE(
      h_res.dim() == 2 && h_res.size(0) == h_res.size(1) && h_res.size(0) >= 1 && h_res.size(0) <= kMaxStreams,
      "h_res must be [N, N] with N from 1 to ", kMaxStreams, ", got ", h_res.sizes());
  const int64_t streams = h_res.size(0);
  TORCH_CHECK_VALUE(x.size(0) % streams == 0, "x must be [B*N, S, D] with N = ", streams, ", got ", x.sizes());
  TORCH_CHECK_VALUE(x.is_contiguous(), "x must be contiguous, got strides ", x.strides(), " for ", x.sizes());
  CheckStorageFormat("x", x);
  CheckStorageFormat("h_res", h_res);
  return {x.size(0) / streams, x.size(1) * x.size(2), static_cast<uint32_t>(streams),
          static_cast<uint32_t>(x.element_size())};
}

} // namespace mhc_res
