// The part of the stand-in runtime that Triton kernels and NPU graphs use.
#include <acl/acl.h>

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "graph.h"
#include "model.h"

namespace {

// A kernel compiled for the CPU, by host_npu.py.
struct Kernel {
  uintptr_t code; // 0 for one that does nothing
  std::string kinds; // of the arguments: p for a pointer, i for int32, l for int64 and f for float
};

// On x86-64 and AArch64, up to eight floats travel in registers of their own, each other argument takes a 64-bit word,
// and a function ignores those after its last. So this one signature calls any kernel.
using Floats = std::array<float, 8>;
using Words = std::array<int64_t, 256>;

template <size_t... F, size_t... W>
void Call(uintptr_t code, const Floats& floats, const Words& words, std::index_sequence<F...>,
          std::index_sequence<W...>) {
  reinterpret_cast<void (*)(decltype(float(F))..., decltype(int64_t(W))...)>(code)(floats[F]..., words[W]...);
}

template <typename T>
T Take(const std::string& packed, size_t& offset) {
  T value;
  offset = (offset + sizeof(T) - 1) / sizeof(T) * sizeof(T);
  packed.copy(reinterpret_cast<char*>(&value), sizeof(T), offset);
  offset += sizeof(T);
  return value;
}

// `packed` holds the arguments as the launcher lays them out for a 910B, each aligned to its size.
void Run(const Kernel& kernel, uint32_t programs, const std::string& packed) {
  Floats floats{};
  Words words{};
  size_t offset = sizeof(void*), float_count = 0, word_count = 0; // the address of the hardware's flags comes first
  for (const char kind : kernel.kinds) {
    if (kind == 'f') {
      floats.at(float_count++) = Take<float>(packed, offset);
    } else if (kind == 'p') { // an allocation, the first value, an offset, a length and a stride
      const int64_t address = Take<int64_t>(packed, offset);
      for (const int64_t word : std::array<int64_t, 5>{0, address, 0, 0, 1}) {
        words.at(word_count++) = word;
      }
    } else {
      words.at(word_count++) = kind == 'i' ? Take<int32_t>(packed, offset) : Take<int64_t>(packed, offset);
    }
  }
  for (uint32_t program = 0; program < programs && kernel.code != 0; ++program) {
    words.at(word_count) = program;
    Call(kernel.code, floats, words, std::make_index_sequence<Floats().size()>(),
         std::make_index_sequence<Words().size()>());
  }
}

using Graph = std::vector<std::function<void()>>;
std::mutex capture_mutex;
std::map<aclrtStream, Graph*> captures;

Graph* CaptureOf(aclrtStream stream) {
  const std::lock_guard lock(capture_mutex);
  const auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

} // namespace

void RunOrCapture(void* stream, const std::function<void()>& work) {
  if (Graph* graph = CaptureOf(stream)) {
    graph->push_back(work);
  } else {
    work();
  }
}

extern "C" {

aclError aclrtBinaryLoadFromData(const void* data, size_t bytes, const aclrtBinaryLoadOptions*, aclrtBinHandle* out) {
  auto* kernel = new Kernel{};
  std::istringstream(std::string(static_cast<const char*>(data), bytes)) >> kernel->code >> kernel->kinds;
  *out = kernel;
  return ACL_SUCCESS;
}

aclError aclrtBinaryGetFunction(const aclrtBinHandle binary, const char*, aclrtFuncHandle* function) {
  *function = binary;
  return ACL_SUCCESS;
}

aclError aclrtGetHardwareSyncAddr(void** address) {
  static char flags;
  *address = &flags;
  return ACL_SUCCESS;
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle function, uint32_t programs, aclrtStream stream,
                                       aclrtLaunchKernelCfg*, void* arguments, size_t bytes, aclrtPlaceHolderInfo*,
                                       size_t) {
  const std::string packed(static_cast<const char*>(arguments), bytes);
  host_model::OnLaunch(stream, [=] { Run(*static_cast<const Kernel*>(function), programs, packed); });
  return aclrtGetLastError(ACL_RT_THREAD_LEVEL);
}

aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
  const std::lock_guard lock(capture_mutex);
  captures[stream] = new Graph;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI* graph) {
  Graph* capture = CaptureOf(stream);
  *status = capture ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  if (graph != nullptr) {
    *graph = capture;
  }
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
  const std::lock_guard lock(capture_mutex);
  *graph = captures.extract(stream).mapped();
  return ACL_SUCCESS;
}

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream) {
  for (const auto& work : *static_cast<Graph*>(graph)) {
    work();
  }
  return ACL_SUCCESS;
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  delete static_cast<Graph*>(graph);
  return ACL_SUCCESS;
}

} // extern "C"
