// What a kernel that on_cpu.py has lowered for the host calls: copies that check their bounds, and buffers.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// MLIR's description of a strided array. `dims` holds its sizes, then its strides, in elements.
typedef struct {
  char *allocation, *data;
  int64_t offset, dims[];
} Array;

typedef struct {
  int64_t rank;
  Array* array;
} RankedArray;

// The bytes of each tensor argument. Such an argument's `allocation` points at its entry here, and so does every view.
typedef struct {
  char *begin, *end;
} Bounds;

enum { kMostTensors = 64 };
Bounds tensor_bounds[kMostTensors];
int64_t stray_values;  // that a copy would have read or written outside a tensor

static int Inside(const Array* array, const char* first, int64_t bytes) {
  const Bounds* bounds = (const Bounds*)array->allocation;
  const int is_tensor = (uintptr_t)bounds - (uintptr_t)tensor_bounds < sizeof tensor_bounds;
  return !is_tensor || (bounds->begin <= first && first + bytes <= bounds->end);
}

static void Copy(int64_t size, int64_t rank, int64_t axis, const Array* source, const char* from, const Array* target,
                 char* to) {
  const int is_run = axis == rank - 1 && source->dims[rank + axis] == 1 && target->dims[rank + axis] == 1;
  if (axis == rank || is_run) {
    const int64_t count = is_run ? source->dims[axis] : 1;
    if (count > 0 && Inside(source, from, count * size) && Inside(target, to, count * size)) {
      memmove(to, from, count * size);
    } else {
      stray_values += count;
    }
    return;
  }
  for (int64_t i = 0; i < source->dims[axis]; ++i) {
    Copy(size, rank, axis + 1, source, from + i * source->dims[rank + axis] * size, target,
         to + i * target->dims[rank + axis] * size);
  }
}

void memrefCopy(int64_t size, const RankedArray* source, const RankedArray* target) {
  const Array *from = source->array, *to = target->array;
  Copy(size, source->rank, 0, from, from->data + from->offset * size, to, to->data + to->offset * size);
}

// Takes the place of malloc. On-chip memory starts with any content: these bytes are NaN in every floating type.
void* __wrap_malloc(size_t bytes) { return memset(malloc(bytes), 0xff, bytes); }
