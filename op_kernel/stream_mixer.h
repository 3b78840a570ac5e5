// out[b, t, :] = sum_r h[r, t] * x[b, r, :] on one vector core, for x and out of [items, streams, length].
//
// A tile holds every stream of its columns, so x is read once and out is written once, each by one copy a tile.
// In a queue buffer the tile lies as in global memory, [item][stream][column], each row padded to whole blocks.
#pragma once

#include <type_traits>

#include "kernel_operator.h"
#include "launch.h"
#include "tile_walk.h"

namespace mhc_res {

template <typename T>
class StreamMixer {
 public:
  __aicore__ inline StreamMixer(AscendC::TPipe& pipe, GM_ADDR x, GM_ADDR out, const Tiling& tiling) : tiling_(tiling) {
    x_.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(x));
    out_.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(out));
    // What a multiply-add reads lies before the bank skew that ends wide_; what it adds to lies after.
    pipe.InitBuffer(loaded_, kQueueBuffers, tiling.queue_bytes);
    pipe.InitBuffer(wide_, tiling.wide_bytes);
    pipe.InitBuffer(mixed_, kQueueBuffers, tiling.queue_bytes);
    if (tiling.sums_bytes != 0) {
      pipe.InitBuffer(sums_, tiling.sums_bytes);
    }
    if (tiling.stage_bytes != 0) {
      pipe.InitBuffer(stage_, tiling.stage_bytes);
    }
  }

  __aicore__ inline void Run(GM_ADDR h, const MatrixLayout& h_layout) {
    TileWalk walk(tiling_, AscendC::GetBlockIdx());
    Tile next;
    bool more = walk.Next(next);
    if (more) {
      Load(next);
    }
    ReadMatrix(h, h_layout); // while the first tile is on its way
    while (more) {
      const Tile tile = next;
      AscendC::LocalTensor<T> x = loaded_.template DeQue<T>();
      // The next load is issued first: behind streams^2 vector instructions it would start late.
      more = walk.Next(next);
      if (more) {
        Load(next);
      }
      AscendC::LocalTensor<T> out = mixed_.template AllocTensor<T>();
      Mix(out, x, tile);
      loaded_.FreeTensor(x);
      mixed_.EnQue(out);
      Store(tile);
    }
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  static constexpr uint32_t kBlock = kBlockBytes / sizeof(T);
  static constexpr int64_t kMaxGapBytes = 0xFFFFFFFF;

  // A tile's rows in global memory, as `count` copies that each start one stream after the last.
  struct Copies {
    int64_t offset;
    uint32_t count;
    uint16_t blocks;
    uint32_t block_bytes;
    uint32_t gap_bytes;
  };

  // Elements from one row to the next in a queue buffer.
  __aicore__ static inline uint32_t Pitch(const Tile& tile) { return (tile.columns + kBlock - 1) / kBlock * kBlock; }

  __aicore__ inline Copies PlanCopies(const Tile& tile) const {
    const Shape& shape = tiling_.shape;
    const int64_t offset = tile.item * shape.streams * shape.length + tile.column;
    const uint32_t rows = tile.items * shape.streams;
    const uint32_t row_bytes = tile.columns * sizeof(T);
    const int64_t gap_bytes = (shape.length - tile.columns) * sizeof(T);
    if (gap_bytes == 0 && row_bytes % kBlockBytes == 0) {
      return {offset, 1, 1, rows * row_bytes, 0};
    }
    if (gap_bytes > kMaxGapBytes) {
      return {offset, rows, 1, row_bytes, 0};
    }
    return {offset, 1, static_cast<uint16_t>(rows), row_bytes, static_cast<uint32_t>(gap_bytes)};
  }

  __aicore__ inline void Load(const Tile& tile) {
    const Copies copies = PlanCopies(tile);
    const AscendC::DataCopyExtParams params(copies.blocks, copies.block_bytes, copies.gap_bytes, 0, 0);
    const AscendC::DataCopyPadExtParams<T> no_padding;
    AscendC::LocalTensor<T> x = loaded_.template AllocTensor<T>();
    for (uint32_t i = 0; i < copies.count; ++i) {
      AscendC::DataCopyPad(x[i * Pitch(tile)], x_[copies.offset + i * tiling_.shape.length], params, no_padding);
    }
    loaded_.EnQue(x);
  }

  __aicore__ inline void Store(const Tile& tile) {
    const Copies copies = PlanCopies(tile);
    const AscendC::DataCopyExtParams params(copies.blocks, copies.block_bytes, 0, copies.gap_bytes, 0);
    AscendC::LocalTensor<T> out = mixed_.template DeQue<T>();
    for (uint32_t i = 0; i < copies.count; ++i) {
      AscendC::DataCopyPad(out_[copies.offset + i * tiling_.shape.length], out[i * Pitch(tile)], params);
    }
    mixed_.FreeTensor(out);
  }

  // The weights are scalar operands, so the scalar unit reads them itself, at any strides.
  __aicore__ inline void ReadMatrix(GM_ADDR h, const MatrixLayout& layout) {
    for (uint32_t r = 0; r < tiling_.shape.streams; ++r) {
      for (uint32_t t = 0; t < tiling_.shape.streams; ++t) {
        h_[r][t] = ReadWeight(h, r * layout.row_stride + t * layout.column_stride, layout.is_float32 != 0);
      }
    }
  }

  __aicore__ static inline float ReadWeight(GM_ADDR h, int64_t index, bool is_float32) {
    if (kIsFloat || is_float32) {
      return ReadScalar<float>(h, index);
    }
    if constexpr (std::is_same_v<T, half>) {
      return static_cast<float>(ReadScalar<half>(h, index));
    } else {
      union { // the scalar unit of A2 and A3 has no bfloat16 cast
        uint32_t bits;
        float value;
      } widened;
      widened.bits = static_cast<uint32_t>(ReadScalar<uint16_t>(h, index)) << 16;
      return widened.value;
    }
  }

  template <typename U>
  __aicore__ static inline U ReadScalar(GM_ADDR address, int64_t index) {
    AscendC::GlobalTensor<U> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ U*>(address));
    return tensor.GetValue(index);
  }

  // Each input stream is added to all the sums before the next. Those instructions do not depend on each other,
  // so the vector pipe drains once a stream and not once an instruction.
  __aicore__ inline void Mix(const AscendC::LocalTensor<T>& out, const AscendC::LocalTensor<T>& x, const Tile& tile) {
    const uint32_t streams = tiling_.shape.streams;
    const uint32_t lanes = tile.items * Pitch(tile);
    const bool in_place = kIsFloat && tile.items == 1;
    const AscendC::LocalTensor<float> sums =
        in_place ? out.template ReinterpretCast<float>() : sums_.template Get<float>();
    for (uint32_t r = 0; r < streams; ++r) {
      const AscendC::LocalTensor<float> stream = Widen(Pack(x[r * Pitch(tile)], tile), lanes);
      for (uint32_t t = 0; t < streams; ++t) {
        if (r == 0) {
          AscendC::Muls(sums[t * lanes], stream, h_[r][t], static_cast<int32_t>(lanes));
        } else {
          AscendC::Axpy(sums[t * lanes], stream, h_[r][t], static_cast<int32_t>(lanes));
        }
      }
      AscendC::PipeBarrier<PIPE_V>(); // sums are ready
    }
    if (!in_place) {
      for (uint32_t t = 0; t < streams; ++t) {
        Emit(out[t * Pitch(tile)], sums[t * lanes], tile);
      }
      AscendC::PipeBarrier<PIPE_V>(); // sums are free
    }
  }

  // One stream of every item in the tile, side by side, so that a vector instruction spans them all.
  __aicore__ inline AscendC::LocalTensor<T> Pack(const AscendC::LocalTensor<T>& first_row, const Tile& tile) {
    if (tile.items == 1) {
      return first_row;
    }
    const AscendC::LocalTensor<T> stage = stage_.template Get<T>();
    AscendC::DataCopy(stage, first_row, RowCopy(tile, tiling_.shape.streams - 1, 0));
    AscendC::PipeBarrier<PIPE_V>();
    return stage;
  }

  __aicore__ inline AscendC::LocalTensor<float> Widen(const AscendC::LocalTensor<T>& stream, uint32_t lanes) {
    if constexpr (kIsFloat) {
      return stream;
    } else {
      const AscendC::LocalTensor<float> wide = wide_.template Get<float>();
      AscendC::Cast(wide, stream, AscendC::RoundMode::CAST_NONE, lanes);
      AscendC::PipeBarrier<PIPE_V>();
      return wide;
    }
  }

  // Undoes Widen and Pack for one stream of sums. This is the only rounding to T.
  __aicore__ inline void Emit(const AscendC::LocalTensor<T>& first_row, const AscendC::LocalTensor<float>& sum,
                              const Tile& tile) {
    const AscendC::DataCopyParams scatter = RowCopy(tile, 0, tiling_.shape.streams - 1);
    if constexpr (kIsFloat) {
      AscendC::DataCopy(first_row, sum, scatter);
    } else {
      const bool packed = tile.items > 1;
      const AscendC::LocalTensor<T> narrow = packed ? stage_.template Get<T>() : first_row;
      AscendC::Cast(narrow, sum, AscendC::RoundMode::CAST_RINT, tile.items * Pitch(tile));
      if (packed) {
        AscendC::PipeBarrier<PIPE_V>();
        AscendC::DataCopy(first_row, narrow, scatter);
        AscendC::PipeBarrier<PIPE_V>();
      }
    }
  }

  // A copy within UB of one row per item, which skips the given numbers of rows after each.
  __aicore__ static inline AscendC::DataCopyParams RowCopy(const Tile& tile, uint32_t src_skip, uint32_t dst_skip) {
    const uint32_t row_blocks = Pitch(tile) / kBlock;
    return AscendC::DataCopyParams(static_cast<uint16_t>(tile.items), static_cast<uint16_t>(row_blocks),
                                   static_cast<uint16_t>(src_skip * row_blocks),
                                   static_cast<uint16_t>(dst_skip * row_blocks));
  }

  const Tiling tiling_;
  float h_[kMaxStreams][kMaxStreams];
  AscendC::GlobalTensor<T> x_;
  AscendC::GlobalTensor<T> out_;
  AscendC::TQue<AscendC::TPosition::VECIN, 1> loaded_;
  AscendC::TQue<AscendC::TPosition::VECOUT, 1> mixed_;
  AscendC::TBuf<AscendC::TPosition::VECCALC> stage_;
  AscendC::TBuf<AscendC::TPosition::VECCALC> wide_;
  AscendC::TBuf<AscendC::TPosition::VECCALC> sums_;
};

template <typename T>
__aicore__ inline void MixStreams(GM_ADDR x, GM_ADDR h, GM_ADDR out, const MatrixLayout& layout, const Tiling& tiling) {
  AscendC::TPipe pipe;
  StreamMixer<T> mixer(pipe, x, out, tiling);
  mixer.Run(h, layout);
}

} // namespace mhc_res
