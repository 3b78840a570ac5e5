// How one mhc_res call is cut up for the vector cores. Plain C++17: it needs no CANN header.
//
// x is seen as [items, streams, length]. A column is the `streams` values at one position of one item: the least
// that can be mixed on its own. Cores share out the columns, and take them through Unified Buffer (UB) in tiles.
#pragma once

#include <algorithm>
#include <cstdint>

namespace mhc_res {

constexpr uint32_t kMaxStreams = 16;
constexpr uint32_t kQueueBuffers = 2;
constexpr uint32_t kBlockBytes = 32;     // alignment of every operand in UB
constexpr uint32_t kLineBytes = 512;     // alignment at which global memory is fastest
constexpr uint32_t kBankSkewBytes = 256; // operands a multiple of 512 bytes apart contend for the same UB banks
constexpr uint32_t kReservedUbBytes = 8 * 1024; // the AscendC library's own scratch space
constexpr uint32_t kMinUbBytes = 64 * 1024;     // holds one line of every stream in every buffer
constexpr uint32_t kEfficientCopyBytes = 16 * 1024;
constexpr uint32_t kMaxCopyBlocks = 4095;
constexpr uint32_t kMaxVectorFloats = 255 * 64;

struct Device {
  uint32_t vector_cores;
  uint32_t ub_bytes; // at least kMinUbBytes
};

struct Shape {
  int64_t items;  // B
  int64_t length; // S * D
  uint32_t streams;
  uint32_t element_bytes;
};

// Passed to the kernel by value.
struct Tiling {
  Shape shape;
  uint32_t cores;
  uint32_t tile_columns; // room in a tile, a whole number of blocks for each stream
  uint32_t tile_items;   // above 1, the streams are so short that a tile packs this many whole items
  // UB buffers. There are 2 * kQueueBuffers of queue_bytes, and one of each other size that is not 0.
  uint32_t queue_bytes; // a tile of x or of out
  uint32_t stage_bytes; // one stream of a packed tile, its items side by side
  uint32_t wide_bytes;  // one stream widened to float32, then the bank skew
  uint32_t sums_bytes;  // a tile of float32 sums, unless they can be built in the output buffer
};

// Sizes the buffers for tiles of `columns` columns, and returns their total.
inline uint32_t SizeBuffers(Tiling& tiling, uint32_t columns, bool packed) {
  const uint32_t streams = tiling.shape.streams;
  const uint32_t row_bytes = columns * tiling.shape.element_bytes;
  const uint32_t float_row_bytes = columns * sizeof(float);
  const bool widened = tiling.shape.element_bytes != sizeof(float);
  tiling.tile_columns = columns;
  tiling.queue_bytes = streams * row_bytes;
  tiling.stage_bytes = packed ? row_bytes : 0;
  tiling.wide_bytes = (widened ? float_row_bytes : 0) + kBankSkewBytes;
  tiling.sums_bytes = widened || packed ? streams * float_row_bytes : 0;
  return 2 * kQueueBuffers * tiling.queue_bytes + tiling.stage_bytes + tiling.wide_bytes + tiling.sums_bytes;
}

inline uint32_t ColumnsThatFit(Tiling tiling, const Device& device, bool packed) {
  const uint32_t fixed_bytes = SizeBuffers(tiling, 0, packed);
  const uint32_t column_bytes = SizeBuffers(tiling, 1, packed) - fixed_bytes;
  return std::min((device.ub_bytes - kReservedUbBytes - fixed_bytes) / column_bytes, kMaxVectorFloats);
}

// `shape` holds at least one element.
inline Tiling PlanTiling(Shape shape, const Device& device) {
  if (shape.streams == 1) { // nothing separates the items, so they are one long stream
    shape.length *= shape.items;
    shape.items = 1;
  }
  Tiling tiling{};
  tiling.shape = shape;

  const int64_t bytes = shape.items * shape.streams * shape.length * shape.element_bytes;
  tiling.cores = static_cast<uint32_t>(std::clamp<int64_t>(bytes / kEfficientCopyBytes, 1, device.vector_cores));

  const int64_t block = kBlockBytes / shape.element_bytes;
  const int64_t line = kLineBytes / shape.element_bytes;
  const int64_t padded_length = (shape.length + block - 1) / block * block;
  const int64_t packed_items = std::min<int64_t>(
      {ColumnsThatFit(tiling, device, true) / padded_length, kMaxCopyBlocks / shape.streams, shape.items});
  const bool packed = packed_items > 1;
  tiling.tile_items = packed ? static_cast<uint32_t>(packed_items) : 1;

  const int64_t room = ColumnsThatFit(tiling, device, packed);
  const int64_t columns = padded_length <= room ? tiling.tile_items * padded_length : room / line * line;
  SizeBuffers(tiling, static_cast<uint32_t>(columns), packed);
  return tiling;
}

} // namespace mhc_res
