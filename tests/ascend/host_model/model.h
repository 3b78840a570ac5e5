// A host model of an Ascend vector core, written from the documented rules of the calls that the kernel uses.
//
// Instructions take effect at once, in program order. On the chip three pipes run them concurrently, so the model
// also tracks which of them the program has ordered, and rejects any access that depends on luck.
// A broken rule ends the process with "host model: <rule>" on stderr.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace host_model {

enum class Pipe { kLoad, kVector, kStore };
enum class Position { kIn, kOut, kCalc };
enum class Type { kFloat32, kFloat16, kBfloat16 };

// A place in Unified Buffer (UB), and which loan of which buffer it was derived from.
struct Local {
  int buffer;
  uint64_t loan;
  uint64_t offset;
};

// `count` blocks of `bytes`, with a gap after each. All in bytes.
struct Blocks {
  uint64_t count;
  uint64_t bytes;
  uint64_t source_gap;
  uint64_t target_gap;
};

struct Chip {
  uint32_t vector_cores = 48;
  uint32_t ub_bytes = 192 * 1024;
  // If false, no data moves and ordering is not checked. Limits, bounds and counts still hold, at any size.
  bool moves_data = true;
};
extern Chip chip;

// The kernel's side: kernel_operator.h is written in these.
int64_t CoreIndex();
int NewQueue(Position position, int depth, int buffers, uint32_t bytes);
Local NewScratch(uint32_t bytes);
Local Allocate(int queue);
void Enqueue(int queue, const Local& tensor);
Local Dequeue(int queue);
void Free(int queue, const Local& tensor);
void Barrier(Pipe pipe);
void Load(const Local& target, const void* source, const Blocks& blocks, size_t element_bytes);
void Store(void* target, const Local& source, const Blocks& blocks, size_t element_bytes);
void CopyWithin(const Local& target, const Local& source, const Blocks& blocks);
void ReadScalar(void* value, const void* source, size_t bytes);
void Multiply(const Local& target, const Local& source, float factor, int64_t count, bool add);
void Convert(const Local& target, Type to, const Local& source, Type from, bool rounds, int64_t count);
float HalfToFloat(uint16_t bits);

// Hands `stream` the work of running `body` on each of `cores` cores in turn.
void RunCores(uint32_t cores, void* stream, std::function<void()> body);

// kernel<<<cores, 0, stream>>>(arguments) is spelt Chevrons(kernel, cores, 0, stream)(arguments) for g++.
template <typename... Arguments>
auto Chevrons(void (*kernel)(Arguments...), uint32_t cores, int, void* stream) {
  return [=](Arguments... arguments) { RunCores(cores, stream, [=] { kernel(arguments...); }); };
}

struct CoreCounts {
  uint64_t loaded_bytes;
  uint64_t stored_bytes;
  uint64_t scalar_bytes; // whole cache lines
  uint64_t copies;       // to or from global memory
  double vector_cycles;
  double copy_cycles; // of the busier copy pipe
  double elapsed_cycles;
};

// The program around the model defines these four. The first two see each range of global memory before it is used.
void OnGlobalRead(const void* address, uint64_t bytes);
void OnGlobalWrite(const void* address, uint64_t bytes);
void OnLaunch(void* stream, const std::function<void()>& work);
void OnCoreDone(const CoreCounts& counts);

void Require(bool holds, const char* rule);

} // namespace host_model
