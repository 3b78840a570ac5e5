// Conversions between float32 and the 16-bit formats, rounding to nearest even.
#pragma once

#include <cstdint>

namespace host_model {

template <typename To, typename From>
inline To BitCast(From from) {
  return __builtin_bit_cast(To, from);
}

inline float WidenBfloat16(uint16_t bits) { return BitCast<float>(static_cast<uint32_t>(bits) << 16); }

inline uint16_t RoundToBfloat16(float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  return value != value ? 0x7FFF : static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

#ifdef __aarch64__
using NativeHalf = __fp16;
#else
using NativeHalf = _Float16;
#endif

inline float WidenHalf(uint16_t bits) { return BitCast<NativeHalf>(bits); }
inline uint16_t RoundToHalf(float value) { return BitCast<uint16_t>(static_cast<NativeHalf>(value)); }

} // namespace host_model
