// CANN's description of the chip, answered from the host model.
#pragma once

#include "model.h"

namespace platform_ascendc {

enum class CoreMemType { UB };

struct PlatformAscendC {
  uint32_t GetCoreNumAiv() const { return host_model::chip.vector_cores; }
  void GetCoreMemSize(const CoreMemType&, uint64_t& size) const { size = host_model::chip.ub_bytes; }
};

struct PlatformAscendCManager {
  static PlatformAscendC* GetInstance() {
    static PlatformAscendC platform;
    return &platform;
  }
};

} // namespace platform_ascendc
