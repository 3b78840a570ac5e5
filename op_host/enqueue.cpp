#include "op_host/enqueue.h"

#include <ATen/ops/empty.h>
#include <acl/acl_rt.h>
#include <c10/core/DeviceGuard.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include "op_host/shape.h"

namespace mhc_res {

at::Tensor Enqueue(const at::Tensor& x, const at::Tensor& h_res) {
  const Dtype dtype = InferDtype(x, h_res);
  const Shape shape = InferShape(x, h_res);
  const c10::DeviceGuard guard(x.device());
  at::Tensor out = at::empty(x.sizes(), x.options());
  if (out.numel() == 0) {
    return out;
  }

  const Device device = QueryDevice();
  TORCH_CHECK(device.vector_cores > 0 && device.ub_bytes >= kMinUbBytes, "mhc_res needs vector cores with at least ",
              kMinUbBytes, " bytes of Unified Buffer; CANN reports ", device.vector_cores, " with ", device.ub_bytes);
  const MatrixLayout h_layout{h_res.stride(0), h_res.stride(1), h_res.scalar_type() == at::kFloat};
  const Call call{x.const_data_ptr(), h_res.const_data_ptr(), out.mutable_data_ptr(), dtype, h_layout,
                  PlanTiling(shape, device)};

  // torch_npu hands work to a stream from a thread of its own, through the task queue. A launch from this thread
  // would overtake what is still queued, and stream(true) would avoid that by making the host wait.
  //
  // The task holds addresses and not tensors, as torch_npu's own do: memory freed in the meantime is reused only by
  // work queued later on the same stream, and leaves the cache only once the queue has drained.
  const aclrtStream stream = c10_npu::getCurrentNPUStream().stream(false);
  at_npu::native::OpCommand::RunOpApi("mhc_res", [call, stream] {
    // A launch returns nothing. The runtime keeps this thread's last error until it is read, so the first read drops
    // any that is not ours. torch_npu raises the one that the task returns.
    aclrtGetLastError(ACL_RT_THREAD_LEVEL);
    Launch(call, stream);
    return aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  });
  return out;
}

} // namespace mhc_res
