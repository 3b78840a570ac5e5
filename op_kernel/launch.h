// What the host sees of the kernel library. Only plain types cross: CANN's compiler builds one side, g++ the other.
#pragma once

#include "tiling.h"

namespace mhc_res {

enum class Dtype { kFloat32, kFloat16, kBfloat16 };

// Passed to the kernel by value. The strides count elements.
struct MatrixLayout {
  int64_t row_stride;
  int64_t column_stride;
  uint32_t is_float32; // if 0, h_res has x's dtype
};

struct Call {
  const void* x;
  const void* h;
  void* out;
  Dtype dtype;
  MatrixLayout h_layout;
  Tiling tiling;
};

// All zero if CANN cannot describe the chip.
Device QueryDevice();

// Puts the kernel on `stream`, an aclrtStream of the calling thread's device, and returns at once.
void Launch(const Call& call, void* stream);

} // namespace mhc_res
