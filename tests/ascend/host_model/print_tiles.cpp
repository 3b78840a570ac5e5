// Writes a tiling and all its tiles to stdout as int64 values. It builds without the model and without CANN.
//
//   print_tiles CORES UB_BYTES ELEMENT_BYTES ITEMS STREAMS LENGTH
#define __aicore__

#include <cstdio>
#include <cstdlib>

#include "tile_walk.h"

static void Print(std::initializer_list<int64_t> values) {
  std::fwrite(values.begin(), sizeof(int64_t), values.size(), stdout);
}

int main(int, char** argv) {
  const auto next = [&argv] { return std::atoll(*++argv); };
  mhc_res::Device device{};
  device.vector_cores = next();
  device.ub_bytes = next();
  mhc_res::Shape shape{};
  shape.element_bytes = next();
  shape.items = next();
  shape.streams = next();
  shape.length = next();

  const mhc_res::Tiling tiling = mhc_res::PlanTiling(shape, device);
  Print({tiling.shape.items, tiling.shape.length, tiling.cores, tiling.queue_bytes,
         tiling.stage_bytes + tiling.wide_bytes + tiling.sums_bytes});
  for (uint32_t core = 0; core < tiling.cores; ++core) {
    mhc_res::TileWalk walk(tiling, core);
    for (mhc_res::Tile tile; walk.Next(tile);) {
      Print({core, tile.item, tile.items, tile.column, tile.columns});
    }
  }
}
