// A stand-in for CANN's runtime: two devices backed by host memory, with the host model behind kernel launches.
// A stream does its work as it is handed over. The declarations are those in the torch_npu wheel.
#include <acl/acl.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <utility>

#include "graph.h"
#include "model.h"

namespace {

constexpr int32_t kDevices = 2;
int32_t contexts[kDevices] = {0, 1}; // a context is the address of its device's number
thread_local int32_t current_device = -1;
thread_local aclError last_error = ACL_SUCCESS;
std::atomic<aclError> launch_error = ACL_SUCCESS;

std::mutex gate_mutex;
std::condition_variable gate_moved;
bool copies_held = false;

struct {
  std::atomic<int64_t> count, device, stream, cores;
} launches;

aclError Allocate(void** address, size_t bytes) {
  return posix_memalign(address, 512, bytes) == 0 ? ACL_SUCCESS : ACL_ERROR_BAD_ALLOC;
}

aclError NewHandle(void** handle) { return Allocate(handle, 1); }

aclError Release(void* address) {
  std::free(address);
  return ACL_SUCCESS;
}

template <typename T, typename U>
aclError Answer(T* result, U value) {
  *result = value;
  return ACL_SUCCESS;
}

} // namespace

// Global memory is checked by run_kernel.cpp, which knows each tensor's extent.
void host_model::OnGlobalRead(const void*, uint64_t) {}
void host_model::OnGlobalWrite(const void*, uint64_t) {}

void host_model::OnLaunch(void* stream, const std::function<void()>& work) {
  if (launch_error != ACL_SUCCESS) {
    last_error = launch_error;
    return;
  }
  ++launches.count;
  launches.device = current_device;
  launches.stream = reinterpret_cast<int64_t>(stream);
  launches.cores = 0;
  RunOrCapture(stream, work);
}

void host_model::OnCoreDone(const CoreCounts&) { ++launches.cores; }

extern "C" {

// For the tests.
int64_t stand_in_launch_count() { return launches.count; }
int64_t stand_in_launch_device() { return launches.device; }
int64_t stand_in_launch_stream() { return launches.stream; }
int64_t stand_in_launch_cores() { return launches.cores; }

void stand_in_fail_launches(aclError error) { launch_error = error; }
void stand_in_set_chip(uint32_t vector_cores, uint32_t ub_bytes) { host_model::chip = {vector_cores, ub_bytes}; }

// While held, an asynchronous copy blocks the thread that hands it over: a producer as slow as a test needs.
void stand_in_hold_copies(bool held) {
  const std::lock_guard lock(gate_mutex);
  copies_held = held;
  gate_moved.notify_all();
}

aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind) {
  host_model::Require(bytes <= room, "a copy is larger than its target");
  std::memmove(target, source, bytes);
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream) {
  std::unique_lock lock(gate_mutex);
  const bool released = gate_moved.wait_for(lock, std::chrono::seconds(20), [] { return !copies_held; });
  host_model::Require(released, "the host waited for a held copy");
  return aclrtMemcpy(target, room, source, bytes, kind);
}

const char* aclrtGetSocName() {
  const char* name = std::getenv("STAND_IN_SOC");
  return name != nullptr ? name : "Ascend910B2";
}

aclError aclrtGetDeviceCount(uint32_t* count) { return Answer(count, std::getenv("STAND_IN_NO_CARD") ? 0 : kDevices); }
aclError aclrtSetDevice(int32_t device) { return Answer(&current_device, device); }
aclError aclrtSetCurrentContext(aclrtContext context) { return aclrtSetDevice(*static_cast<int32_t*>(context)); }

aclError aclrtGetDevice(int32_t* device) {
  return current_device < 0 ? ACL_ERROR_RT_CONTEXT_NULL : Answer(device, current_device);
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return current_device < 0 ? ACL_ERROR_RT_CONTEXT_NULL : Answer(context, &contexts[current_device]);
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) { return Answer(free, *total = size_t{8} << 30); }
aclError aclrtGetDeviceInfo(uint32_t, aclrtDevAttr, int64_t* value) { return Answer(value, 0); }
aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) { return Answer(value, 0); }
aclError aclrtQueryEventStatus(aclrtEvent, aclrtEventRecordedStatus* status) {
  return Answer(status, ACL_EVENT_RECORDED_STATUS_COMPLETE);
}
aclError aclGetDeviceCapability(uint32_t, aclDeviceInfo asked, int64_t* value) {
  const int64_t vector_cores = host_model::chip.vector_cores, l2_bytes = 192 << 20;
  const int64_t cores = asked == ACL_DEVICE_INFO_AI_CORE_NUM ? vector_cores / 2 : vector_cores;
  return Answer(value, asked == ACL_DEVICE_INFO_L2_SIZE ? l2_bytes : cores);
}
aclError aclsysGetCANNVersion(aclCANNPackageName, aclCANNPackageVersion* package) {
  std::strcpy(package->version, CANN_VERSION);
  return ACL_SUCCESS;
}
aclError aclrtGetStreamResLimit(aclrtStream, aclrtDevResLimitType type, uint32_t* cores) {
  return Answer(cores, host_model::chip.vector_cores / (type == ACL_RT_DEV_RES_CUBE_CORE ? 2 : 1));
}
aclError aclrtDeviceGetUuid(int32_t, aclrtUuid* uuid) { return Answer(uuid, aclrtUuid{}); }
aclError aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, ACL_SUCCESS); }
const char* aclGetRecentErrMsg() { return ""; }

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) { return Allocate(address, bytes); }
aclError aclrtMallocAlign32(void** address, size_t bytes, aclrtMemMallocPolicy) { return Allocate(address, bytes); }
aclError aclrtMallocHost(void** address, size_t bytes) { return Allocate(address, bytes); }
aclError aclrtFree(void* address) { return Release(address); }
aclError aclrtFreeHost(void* address) { return Release(address); }

aclError aclrtCreateStream(aclrtStream* stream) { return NewHandle(stream); }
aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) { return NewHandle(stream); }
aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) { return NewHandle(event); }
aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) { return NewHandle(event); }

} // extern "C"
