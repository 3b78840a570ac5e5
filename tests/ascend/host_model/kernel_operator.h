// The AscendC calls that the kernel uses, on the host model. A call or dtype that is not here does not compile.
#pragma once

#include <type_traits>

#include "model.h"

#define __aicore__
#define __global__
#define __vector__
#define __gm__
#define GM_ADDR uint8_t*

// The scalar unit can widen a half. It can do nothing with a bfloat16.
struct half {
  uint16_t bits;
  explicit operator float() const { return host_model::HalfToFloat(bits); }
};
struct bfloat16_t {
  uint16_t bits;
};

constexpr host_model::Pipe PIPE_V = host_model::Pipe::kVector;

namespace AscendC {

struct TPosition {
  static constexpr host_model::Position VECIN = host_model::Position::kIn;
  static constexpr host_model::Position VECOUT = host_model::Position::kOut;
  static constexpr host_model::Position VECCALC = host_model::Position::kCalc;
};

enum class RoundMode { CAST_NONE, CAST_RINT };

inline int64_t GetBlockIdx() { return host_model::CoreIndex(); }

template <typename T>
class GlobalTensor {
 public:
  void SetGlobalBuffer(T* buffer) { data = buffer; }
  GlobalTensor operator[](uint64_t offset) const { return {data + offset}; }
  T GetValue(uint64_t offset) const {
    T value;
    host_model::ReadScalar(&value, data + offset, sizeof(T));
    return value;
  }
  T* data = nullptr;
};

template <typename T>
class LocalTensor {
 public:
  LocalTensor operator[](uint32_t offset) const { return {{at.buffer, at.loan, at.offset + offset * sizeof(T)}}; }
  template <typename U>
  LocalTensor<U> ReinterpretCast() const {
    return {at};
  }
  host_model::Local at{-1, 0, 0};
};

template <host_model::Position position, int32_t depth>
class TQue {
 public:
  template <typename T>
  LocalTensor<T> AllocTensor() {
    return {host_model::Allocate(id)};
  }
  template <typename T>
  void EnQue(const LocalTensor<T>& tensor) {
    host_model::Enqueue(id, tensor.at);
  }
  template <typename T>
  LocalTensor<T> DeQue() {
    return {host_model::Dequeue(id)};
  }
  template <typename T>
  void FreeTensor(LocalTensor<T>& tensor) {
    host_model::Free(id, tensor.at);
  }
  int id = -1;
};

template <host_model::Position position>
class TBuf {
 public:
  template <typename T>
  LocalTensor<T> Get() {
    host_model::Require(at.buffer >= 0, "a buffer is used before InitBuffer");
    return {at};
  }
  host_model::Local at{-1, 0, 0};
};

class TPipe {
 public:
  template <host_model::Position position, int32_t depth>
  void InitBuffer(TQue<position, depth>& queue, uint8_t buffers, uint32_t bytes) {
    queue.id = host_model::NewQueue(position, depth, buffers, bytes);
  }
  void InitBuffer(TBuf<TPosition::VECCALC>& buffer, uint32_t bytes) { buffer.at = host_model::NewScratch(bytes); }
};

template <host_model::Pipe pipe>
void PipeBarrier() {
  host_model::Barrier(pipe);
}

// Lengths and gaps count 32-byte blocks.
struct DataCopyParams {
  DataCopyParams(uint16_t count, uint16_t length, uint16_t source_gap, uint16_t target_gap)
      : blocks{count, length * 32ull, source_gap * 32ull, target_gap * 32ull} {}
  host_model::Blocks blocks;
};

// The length and the gap in global memory count bytes. The gap in UB counts 32-byte blocks.
struct DataCopyExtParams {
  DataCopyExtParams(uint16_t count, uint32_t bytes, uint32_t source_gap, uint32_t target_gap, uint32_t)
      : blocks{count, bytes, source_gap, target_gap} {}
  host_model::Blocks blocks;
};

template <typename T>
struct DataCopyPadExtParams {
  DataCopyPadExtParams() {}
};

template <typename T>
void DataCopyPad(const LocalTensor<T>& target, const GlobalTensor<T>& source, const DataCopyExtParams& params,
                 const DataCopyPadExtParams<T>&) {
  host_model::Blocks blocks = params.blocks;
  blocks.target_gap *= 32;
  host_model::Load(target.at, source.data, blocks, sizeof(T));
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& target, const LocalTensor<T>& source, const DataCopyExtParams& params) {
  host_model::Blocks blocks = params.blocks;
  blocks.source_gap *= 32;
  host_model::Store(target.data, source.at, blocks, sizeof(T));
}

template <typename T>
void DataCopy(const LocalTensor<T>& target, const LocalTensor<T>& source, const DataCopyParams& params) {
  host_model::CopyWithin(target.at, source.at, params.blocks);
}

// A2 and A3 have neither for bfloat16. They have both for half, which the model leaves out: sums are float32.
template <typename T>
void Muls(const LocalTensor<T>& target, const LocalTensor<T>& source, const T& factor, const int32_t& count) {
  static_assert(std::is_same_v<T, float>, "host model: Muls does not support this dtype");
  host_model::Multiply(target.at, source.at, factor, count, false);
}

template <typename T, typename U>
void Axpy(const LocalTensor<T>& target, const LocalTensor<U>& source, const U& factor, const int32_t& count) {
  static_assert(std::is_same_v<T, float> && std::is_same_v<U, float>, "host model: Axpy does not support this dtype");
  host_model::Multiply(target.at, source.at, factor, count, true);
}

constexpr host_model::Type TypeOf(float) { return host_model::Type::kFloat32; }
constexpr host_model::Type TypeOf(half) { return host_model::Type::kFloat16; }
constexpr host_model::Type TypeOf(bfloat16_t) { return host_model::Type::kBfloat16; }

template <typename T, typename U>
void Cast(const LocalTensor<T>& target, const LocalTensor<U>& source, const RoundMode& mode, uint32_t count) {
  static_assert(sizeof(T) != sizeof(U), "host model: Cast does not support these dtypes");
  host_model::Convert(target.at, TypeOf(T{}), source.at, TypeOf(U{}), mode == RoundMode::CAST_RINT, count);
}

} // namespace AscendC
