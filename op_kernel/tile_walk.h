// The tiles of one core, in address order. Plain C++ but for the __aicore__ qualifier.
#pragma once

#include "tiling.h"

namespace mhc_res {

// Columns [column, column + columns) of items [item, item + items). A tile of several items holds them whole.
struct Tile {
  int64_t item;
  int64_t column;
  uint32_t items;
  uint32_t columns;
};

class TileWalk {
 public:
  __aicore__ inline TileWalk(const Tiling& tiling, int64_t core)
      : length_(tiling.shape.length),
        line_(kLineBytes / tiling.shape.element_bytes),
        tile_columns_(tiling.tile_columns),
        tile_items_(tiling.tile_items),
        next_(FirstColumn(tiling, core)),
        end_(FirstColumn(tiling, core + 1)) {}

  // Returns false, and leaves `tile` alone, once the core's share is done.
  __aicore__ inline bool Next(Tile& tile) {
    const int64_t left = end_ - next_;
    if (left == 0) {
      return false;
    }
    tile.item = next_ / length_;
    tile.column = next_ - tile.item * length_;
    const int64_t span = Min(length_ - tile.column, left);
    tile.items = span == length_ ? static_cast<uint32_t>(Min(left / length_, tile_items_)) : 1;
    // Equal parts, so that a span just over a tile does not end in a tiny copy.
    const int64_t part = CeilDiv(span, CeilDiv(span, tile_columns_));
    tile.columns = static_cast<uint32_t>(Min(CeilDiv(part, line_) * line_, span));
    next_ += static_cast<int64_t>(tile.items) * tile.columns;
    return true;
  }

 private:
  __aicore__ static inline int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
  __aicore__ static inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

  // An equal share of all items' columns, moved back to a whole number of lines from the start of its stream.
  __aicore__ inline int64_t FirstColumn(const Tiling& tiling, int64_t core) const {
    const int64_t even = tiling.shape.items * length_ * core / tiling.cores;
    return even - even % length_ % line_;
  }

  int64_t length_;
  int64_t line_;
  int64_t tile_columns_;
  int64_t tile_items_;
  int64_t next_;
  int64_t end_;
};

} // namespace mhc_res
