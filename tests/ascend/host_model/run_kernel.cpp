// Runs one call on the host model, and checks that it reads x once, writes out once and touches nothing else.
//
//   run_kernel CORES UB_BYTES DTYPE ITEMS STREAMS LENGTH X_OFFSET H_IS_FLOAT32 H_ROW_STRIDE H_COLUMN_STRIDE MOVES_DATA
//
// If data moves, stdin holds the bytes of x and then of h's storage, and stdout begins with the bytes of out.
// Then stdout has a line of counts for each core.
#include <sys/mman.h>

#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

#include "launch.h"
#include "model.h"

namespace {

using host_model::Require;

// A tensor in global memory, and the parts of it that have been visited.
class Region {
 public:
  // Pages are only backed once touched, so a call that moves no data can be larger than memory.
  void Allocate(uint64_t bytes, uint64_t misalignment) {
    void* pages = mmap(nullptr, bytes + misalignment, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    Require(pages != MAP_FAILED, "out of address space");
    data = static_cast<uint8_t*>(pages) + misalignment;
    size = bytes;
  }

  bool Holds(const void* address, uint64_t bytes) const {
    return Offset(address) < size && bytes <= size - Offset(address);
  }

  // Returns false if some of the range has been visited before.
  bool Visit(const void* address, uint64_t bytes) {
    const uint64_t start = Offset(address);
    const auto after = visited_.upper_bound(start);
    const auto before = std::prev(after);
    if (before->second > start || (after != visited_.end() && after->first < start + bytes)) {
      return false;
    }
    (before->second == start ? before->second : visited_[start]) = start + bytes;
    visited_bytes_ += bytes;
    return true;
  }

  bool AllVisited() const { return visited_bytes_ == size; }

  uint8_t* data = nullptr;
  uint64_t size = 0;

 private:
  uint64_t Offset(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data);
  }

  std::map<uint64_t, uint64_t> visited_{{0, 0}}; // start -> end
  uint64_t visited_bytes_ = 0;
};

Region x, h, out;
std::vector<host_model::CoreCounts> cores;

} // namespace

void host_model::OnGlobalRead(const void* address, uint64_t bytes) {
  if (!h.Holds(address, bytes)) {
    Require(x.Holds(address, bytes), "a read outside x and h");
    Require(x.Visit(address, bytes), "part of x is read twice");
  }
}

void host_model::OnGlobalWrite(const void* address, uint64_t bytes) {
  Require(out.Holds(address, bytes), "a write outside out");
  Require(out.Visit(address, bytes), "part of out is written twice");
}

void host_model::OnLaunch(void*, const std::function<void()>& work) { work(); }

void host_model::OnCoreDone(const CoreCounts& counts) { cores.push_back(counts); }

int main(int argc, char** argv) {
  Require(argc == 12, "run_kernel takes 11 arguments");
  const auto next = [&argv] { return std::atoll(*++argv); };
  host_model::chip.vector_cores = next();
  host_model::chip.ub_bytes = next();
  const auto dtype = static_cast<mhc_res::Dtype>(next());
  mhc_res::Shape shape{};
  shape.element_bytes = dtype == mhc_res::Dtype::kFloat32 ? 4 : 2;
  shape.items = next();
  shape.streams = next();
  shape.length = next();
  const int64_t x_offset = next();
  mhc_res::MatrixLayout layout{};
  layout.is_float32 = next();
  layout.row_stride = next();
  layout.column_stride = next();
  host_model::chip.moves_data = next();

  const int64_t h_elements = (shape.streams - 1) * (layout.row_stride + layout.column_stride) + 1;
  x.Allocate(shape.items * shape.streams * shape.length * shape.element_bytes, x_offset * shape.element_bytes);
  h.Allocate(h_elements * (layout.is_float32 ? 4 : shape.element_bytes), 0);
  out.Allocate(x.size, 0);
  if (host_model::chip.moves_data) {
    Require(std::fread(x.data, x.size, 1, stdin) == 1 && std::fread(h.data, h.size, 1, stdin) == 1, "stdin is short");
  }

  const mhc_res::Tiling tiling = mhc_res::PlanTiling(shape, mhc_res::QueryDevice());
  mhc_res::Launch({x.data, h.data, out.data, dtype, layout, tiling}, nullptr);
  Require(x.AllVisited(), "part of x is never read");
  Require(out.AllVisited(), "part of out is never written");

  if (host_model::chip.moves_data) {
    std::fwrite(out.data, out.size, 1, stdout);
  }
  for (const host_model::CoreCounts& core : cores) {
    std::printf("%" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 " %.0f %.0f %.0f\n", core.loaded_bytes,
                core.stored_bytes, core.scalar_bytes, core.copies, core.vector_cycles, core.copy_cycles,
                core.elapsed_cycles);
  }
}
