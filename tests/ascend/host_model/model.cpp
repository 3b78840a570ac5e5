#include "model.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <set>
#include <vector>

#include "floats.h"

namespace host_model {

Chip chip;

void Require(bool holds, const char* rule) {
  if (!holds) {
    std::fprintf(stderr, "host model: %s\n", rule);
    std::_Exit(1);
  }
}

namespace {

// The limits are stated again here, and not taken from op_kernel/, so that a wrong one there is caught.
constexpr uint64_t kBlock = 32;
constexpr uint64_t kLibraryUbBytes = 8 * 1024;
constexpr uint64_t kCacheLine = 64;
constexpr uint64_t kFloatsPerRepeat = 64;
// One core's share of 1.6 TB/s among 48 cores at 1.8 GHz, half for each direction.
constexpr double kCopyBytesPerCycle = 1.6e12 / 48 / 1.8e9 / 2;
constexpr int kPipes = 3;

// How many instructions of each pipe are known to be complete, and the cycle by which they are.
struct Progress {
  std::array<uint64_t, kPipes> done{};
  double cycle = 0;
};

struct PipeState {
  uint64_t issued = 0;
  Progress known;
  double busy_cycles = 0;
};

// The last instructions that touched a block of UB, by their number in their pipe. 0 is none.
struct BlockHistory {
  int writer = 0;
  uint64_t written = 0;
  uint64_t read[kPipes] = {};
};

enum class State { kFree, kFilling, kQueued, kDraining, kScratch };

struct Buffer {
  Position position;
  int queue;
  State state;
  uint64_t loan = 0;
  Progress handed_over; // what its next user waits for
  // Each buffer is its own allocation, so that AddressSanitizer guards its ends too.
  std::vector<uint8_t> bytes;
  std::vector<BlockHistory> history;
  uint64_t size;
};

struct Queue {
  Pipe producer;
  Pipe consumer;
  size_t depth;
  std::deque<int> free;
  std::deque<int> queued;
};

struct Core {
  int64_t index;
  uint64_t ub_used = 0;
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  std::array<PipeState, kPipes> pipes;
  std::set<uintptr_t> cache_lines;
  CoreCounts counts{};
};

thread_local Core* core = nullptr;

uint64_t CeilDiv(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
uint64_t PadToBlock(uint64_t bytes) { return CeilDiv(bytes, kBlock) * kBlock; }
PipeState& StateOf(Pipe pipe) { return core->pipes[static_cast<int>(pipe)]; }

// An event, which fires when all that `pipe` has been given is complete.
Progress Signal(Pipe pipe) {
  Progress event = StateOf(pipe).known;
  event.done[static_cast<int>(pipe)] = StateOf(pipe).issued;
  return event;
}

void Wait(Pipe pipe, const Progress& event) {
  Progress& known = StateOf(pipe).known;
  for (int other = 0; other < kPipes; ++other) {
    known.done[other] = std::max(known.done[other], event.done[other]);
  }
  known.cycle = std::max(known.cycle, event.cycle);
}

void Issue(Pipe pipe, double cycles) {
  PipeState& state = StateOf(pipe);
  ++state.issued;
  state.known.cycle += cycles;
  state.busy_cycles += cycles;
}

int NewBuffer(Position position, int queue, uint32_t bytes) {
  Require(bytes > 0, "InitBuffer of 0 bytes");
  Buffer buffer{};
  buffer.position = position;
  buffer.queue = queue;
  buffer.state = queue < 0 ? State::kScratch : State::kFree;
  buffer.size = PadToBlock(bytes);
  core->ub_used += buffer.size;
  Require(core->ub_used + kLibraryUbBytes <= chip.ub_bytes, "UB overflow");
  Require(core->buffers.size() < 64, "more than 64 buffers");
  if (chip.moves_data) {
    buffer.bytes.resize(buffer.size);
    buffer.history.resize(buffer.size / kBlock);
  }
  core->buffers.push_back(std::move(buffer));
  return static_cast<int>(core->buffers.size()) - 1;
}

Queue& QueueOf(int queue) {
  Require(queue >= 0, "a queue is used before InitBuffer");
  return core->queues[queue];
}

Buffer& BufferOf(const Local& tensor) {
  Require(tensor.buffer >= 0, "a tensor has no buffer");
  Buffer& buffer = core->buffers[tensor.buffer];
  Require(tensor.loan == buffer.loan && buffer.state != State::kFree, "a tensor is used after FreeTensor");
  return buffer;
}

// Lets the instruction just issued on `pipe` at `bytes` of UB, `skip` bytes into `tensor`. Null if no data moves.
uint8_t* Access(Pipe pipe, const Local& tensor, uint64_t skip, uint64_t bytes, bool reads, bool writes) {
  Buffer& buffer = BufferOf(tensor);
  const uint64_t start = tensor.offset + skip;
  Require(buffer.state != State::kQueued, "a tensor is used between EnQue and DeQue");
  Require(start % kBlock == 0, "a UB operand is not aligned to 32 bytes");
  Require(start + bytes <= buffer.size, "an operand runs past the end of its buffer");
  if (!chip.moves_data) {
    return nullptr;
  }
  const int self = static_cast<int>(pipe);
  const uint64_t now = StateOf(pipe).issued;
  const auto done = StateOf(pipe).known.done;
  BlockHistory* const end = buffer.history.data() + CeilDiv(start + bytes, kBlock);
  for (BlockHistory* block = buffer.history.data() + start / kBlock; block != end; ++block) {
    Require(!reads || block->written != 0, "UB is read before it is written");
    Require(block->written <= done[block->writer], "missing barrier: an earlier write may be unfinished");
    if (writes) {
      for (int other = 0; other < kPipes; ++other) {
        const bool own_read = other == self && block->read[other] == now;
        Require(own_read || block->read[other] <= done[other], "missing barrier: an earlier read may be unfinished");
      }
      block->writer = self;
      block->written = now;
    } else {
      block->read[self] = now;
    }
  }
  return buffer.bytes.data() + start;
}

const uint8_t* Read(Pipe pipe, const Local& tensor, uint64_t skip, uint64_t bytes) {
  return Access(pipe, tensor, skip, bytes, true, false);
}

uint8_t* Write(Pipe pipe, const Local& tensor, uint64_t skip, uint64_t bytes) {
  return Access(pipe, tensor, skip, bytes, false, true);
}

void RequireBlockCount(const Blocks& blocks) {
  Require(blocks.count >= 1 && blocks.count <= 4095, "a copy needs 1 to 4095 blocks");
}

// Checks and counts a copy to or from global memory. Returns the bytes it moves.
uint64_t IssueGlobalCopy(Pipe pipe, const Blocks& blocks, size_t element_bytes) {
  RequireBlockCount(blocks);
  Require(blocks.bytes >= 1 && blocks.bytes <= 2097151, "a copied block needs 1 to 2097151 bytes");
  Require(blocks.bytes % element_bytes == 0, "a copied block is not a whole number of elements");
  Issue(pipe, blocks.count * PadToBlock(blocks.bytes) / kCopyBytesPerCycle);
  ++core->counts.copies;
  return blocks.count * blocks.bytes;
}

void ReportGlobal(void (*report)(const void*, uint64_t), const void* address, const Blocks& blocks, uint64_t gap) {
  if (gap == 0) {
    report(address, blocks.count * blocks.bytes);
    return;
  }
  for (uint64_t i = 0; i < blocks.count; ++i) {
    report(static_cast<const uint8_t*>(address) + i * (blocks.bytes + gap), blocks.bytes);
  }
}

// With no data to move, a copy's last block is the one that decides whether it fits.
uint64_t FirstBlockToVisit(const Blocks& blocks) { return chip.moves_data ? 0 : blocks.count - 1; }

void IssueVector(const Local& target, const Local& source, int64_t count, int cycles_per_repeat) {
  // A count of 0 does nothing on A2 and A3, but is undefined on 950.
  Require(count >= 1 && CeilDiv(count, kFloatsPerRepeat) <= 255, "a vector instruction needs 1 to 255 repeats");
  Require(target.buffer != source.buffer, "a vector instruction's operands share a buffer");
  Issue(Pipe::kVector, static_cast<double>(CeilDiv(count, kFloatsPerRepeat) * cycles_per_repeat));
}

template <typename To, typename From, typename Function>
void Map(uint8_t* target, const uint8_t* source, int64_t count, Function function) {
  To* to = reinterpret_cast<To*>(target);
  const From* from = reinterpret_cast<const From*>(source);
  for (int64_t i = 0; chip.moves_data && i < count; ++i) {
    to[i] = function(from[i], to[i]);
  }
}

} // namespace

int64_t CoreIndex() { return core->index; }

float HalfToFloat(uint16_t bits) { return WidenHalf(bits); }

int NewQueue(Position position, int depth, int buffers, uint32_t bytes) {
  Require(position != Position::kCalc, "a queue is VECIN or VECOUT");
  const int id = static_cast<int>(core->queues.size());
  const bool inward = position == Position::kIn;
  Queue queue{inward ? Pipe::kLoad : Pipe::kVector, inward ? Pipe::kVector : Pipe::kStore, size_t(depth), {}, {}};
  for (int i = 0; i < buffers; ++i) {
    queue.free.push_back(NewBuffer(position, id, bytes));
  }
  const auto here = [=](const Buffer& buffer) { return buffer.position == position; };
  Require(std::count_if(core->buffers.begin(), core->buffers.end(), here) <= 8, "more than 8 buffers at one position");
  core->queues.push_back(queue);
  return id;
}

Local NewScratch(uint32_t bytes) { return {NewBuffer(Position::kCalc, -1, bytes), 0, 0}; }

Local Allocate(int id) {
  Queue& queue = QueueOf(id);
  Require(!queue.free.empty(), "AllocTensor with no free buffer");
  const int index = queue.free.front();
  queue.free.pop_front();
  Buffer& buffer = core->buffers[index];
  buffer.state = State::kFilling;
  for (BlockHistory& block : buffer.history) { // the contents are unspecified again
    Require(block.written <= buffer.handed_over.done[block.writer], "a buffer was freed while being written");
    block.written = 0;
  }
  Wait(queue.producer, buffer.handed_over);
  return {index, ++buffer.loan, 0};
}

void Enqueue(int id, const Local& tensor) {
  Queue& queue = QueueOf(id);
  Buffer& buffer = BufferOf(tensor);
  Require(buffer.queue == id && buffer.state == State::kFilling, "EnQue of a tensor not allocated from this queue");
  Require(queue.queued.size() < queue.depth, "EnQue on a full queue");
  buffer.state = State::kQueued;
  buffer.handed_over = Signal(queue.producer);
  queue.queued.push_back(tensor.buffer);
}

Local Dequeue(int id) {
  Queue& queue = QueueOf(id);
  Require(!queue.queued.empty(), "DeQue on an empty queue");
  const int index = queue.queued.front();
  queue.queued.pop_front();
  Buffer& buffer = core->buffers[index];
  buffer.state = State::kDraining;
  Wait(queue.consumer, buffer.handed_over);
  return {index, buffer.loan, 0};
}

void Free(int id, const Local& tensor) {
  Queue& queue = QueueOf(id);
  Buffer& buffer = BufferOf(tensor);
  Require(buffer.queue == id && buffer.state == State::kDraining, "FreeTensor of a tensor not taken from this queue");
  buffer.state = State::kFree;
  buffer.handed_over = Signal(queue.consumer);
  queue.free.push_back(tensor.buffer);
}

void Barrier(Pipe pipe) { Wait(pipe, Signal(pipe)); }

void Load(const Local& target, const void* source, const Blocks& blocks, size_t element_bytes) {
  Require(BufferOf(target).position != Position::kCalc, "DataCopyPad cannot reach VECCALC");
  core->counts.loaded_bytes += IssueGlobalCopy(Pipe::kLoad, blocks, element_bytes);
  ReportGlobal(OnGlobalRead, source, blocks, blocks.source_gap);
  const uint64_t padded = PadToBlock(blocks.bytes);
  for (uint64_t i = FirstBlockToVisit(blocks); i < blocks.count; ++i) {
    if (uint8_t* to = Write(Pipe::kLoad, target, i * (padded + blocks.target_gap), padded)) {
      std::memcpy(to, static_cast<const uint8_t*>(source) + i * (blocks.bytes + blocks.source_gap), blocks.bytes);
      std::memset(to + blocks.bytes, 0xFF, padded - blocks.bytes); // NaN in every dtype, should it reach a result
    }
  }
}

void Store(void* target, const Local& source, const Blocks& blocks, size_t element_bytes) {
  Require(BufferOf(source).position != Position::kCalc, "DataCopyPad cannot reach VECCALC");
  core->counts.stored_bytes += IssueGlobalCopy(Pipe::kStore, blocks, element_bytes);
  ReportGlobal(OnGlobalWrite, target, blocks, blocks.target_gap);
  const uint64_t padded = PadToBlock(blocks.bytes);
  for (uint64_t i = FirstBlockToVisit(blocks); i < blocks.count; ++i) {
    if (const uint8_t* from = Read(Pipe::kStore, source, i * (padded + blocks.source_gap), padded)) {
      std::memcpy(static_cast<uint8_t*>(target) + i * (blocks.bytes + blocks.target_gap), from, blocks.bytes);
    }
  }
}

void CopyWithin(const Local& target, const Local& source, const Blocks& blocks) {
  const Position from = BufferOf(source).position;
  const Position to = BufferOf(target).position;
  Require((from == Position::kIn && to == Position::kCalc) || (from == Position::kCalc && to == Position::kOut),
          "a copy within UB goes from VECIN to VECCALC or from VECCALC to VECOUT");
  RequireBlockCount(blocks);
  Issue(Pipe::kVector, static_cast<double>(blocks.count * CeilDiv(blocks.bytes, 256)));
  for (uint64_t i = FirstBlockToVisit(blocks); i < blocks.count; ++i) {
    const uint8_t* read = Read(Pipe::kVector, source, i * (blocks.bytes + blocks.source_gap), blocks.bytes);
    if (uint8_t* written = Write(Pipe::kVector, target, i * (blocks.bytes + blocks.target_gap), blocks.bytes)) {
      std::memcpy(written, read, blocks.bytes);
    }
  }
}

void ReadScalar(void* value, const void* source, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(source);
  Require(address % bytes == 0, "a scalar read is not aligned");
  OnGlobalRead(source, bytes);
  if (core->cache_lines.insert(address / kCacheLine).second) {
    core->counts.scalar_bytes += kCacheLine;
  }
  std::memcpy(value, source, bytes);
}

void Multiply(const Local& target, const Local& source, float factor, int64_t count, bool add) {
  IssueVector(target, source, count, add ? 2 : 1);
  const uint8_t* from = Read(Pipe::kVector, source, 0, count * sizeof(float));
  uint8_t* to = Access(Pipe::kVector, target, 0, count * sizeof(float), add, true);
  Map<float, float>(to, from, count, [=](float x, float sum) { return add ? sum + factor * x : factor * x; });
}

void Convert(const Local& target, Type to, const Local& source, Type from, bool rounds, int64_t count) {
  const bool widens = to == Type::kFloat32;
  Require(rounds != widens, "Cast widens with CAST_NONE and narrows with CAST_RINT");
  IssueVector(target, source, count, widens ? 2 : 1);
  const uint8_t* read = Read(Pipe::kVector, source, 0, count * (widens ? 2 : 4));
  uint8_t* written = Write(Pipe::kVector, target, 0, count * (widens ? 4 : 2));
  if (widens) {
    const bool is_half = from == Type::kFloat16;
    Map<float, uint16_t>(written, read, count,
                         [=](uint16_t x, float) { return is_half ? WidenHalf(x) : WidenBfloat16(x); });
  } else {
    const bool is_half = to == Type::kFloat16;
    Map<uint16_t, float>(written, read, count,
                         [=](float x, uint16_t) { return is_half ? RoundToHalf(x) : RoundToBfloat16(x); });
  }
}

static void RunEachCore(uint32_t cores, const std::function<void()>& body) {
  for (uint32_t index = 0; index < cores; ++index) {
    Core state{};
    state.index = index;
    core = &state;
    body();
    for (const Buffer& buffer : state.buffers) {
      Require(buffer.state == State::kFree || buffer.state == State::kScratch, "a tensor is never freed");
    }
    for (const PipeState& pipe : state.pipes) {
      state.counts.elapsed_cycles = std::max(state.counts.elapsed_cycles, pipe.known.cycle);
    }
    state.counts.vector_cycles = StateOf(Pipe::kVector).busy_cycles;
    state.counts.copy_cycles = std::max(StateOf(Pipe::kLoad).busy_cycles, StateOf(Pipe::kStore).busy_cycles);
    core = nullptr;
    OnCoreDone(state.counts);
  }
}

void RunCores(uint32_t cores, void* stream, std::function<void()> body) {
  Require(cores >= 1 && cores <= chip.vector_cores, "a launch needs from 1 to the chip's number of vector cores");
  OnLaunch(stream, [=] { RunEachCore(cores, body); });
}

} // namespace host_model
