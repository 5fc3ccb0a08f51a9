#include "pack/gguf_types.h"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <string>

namespace woq {
namespace {

// Unpacks `Count` fields of `Bits` bits, which become the bits of `to` from `Shift` up. The file takes runs of `Run`
// bytes, and gives the lowest field of each byte in a run, then the next field of each, and so on.
template <int Bits, Index Run, Index Count, int Shift = 0>
WOQ_INLINE void unweave(const uint8_t* __restrict from, uint8_t* __restrict to) {
  for (Index run = 0; run < Count * Bits / 8; run += Run) {
    WOQ_UNROLL for (int low = 0; low < 8; low += Bits, to += Run) {
      for (Index i = 0; i < Run; ++i) {
        const auto field = static_cast<uint8_t>((from[run + i] >> low & ((1 << Bits) - 1)) << Shift);
        to[i] = Shift == 0 ? field : to[i] | field;
      }
    }
  }
}

// Returns bit i of `bits` as byte i.
WOQ_INLINE uint64_t spread_bits(uint8_t bits) {
  return ((bits * 0x0101010101010101U & 0x8040201008040201U) + 0x7f7f7f7f7f7f7f7fU) >> 7 & 0x0101010101010101U;
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <bool HasOffset, bool HasFifthBit>
void short_block(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  if (HasOffset) block.offset = read_as<uint16_t>(bytes + 2);
  const uint8_t* fifths = bytes + (HasOffset ? 4 : 2);
  unweave<4, 16, 32>(fifths + (HasFifthBit ? 4 : 0), block.codes);
  for (Index i = 0; HasFifthBit && i < 4; ++i) {
    write_as(block.codes + 8 * i, read_as<uint64_t>(block.codes + 8 * i) | spread_bits(fifths[i]) << 4);
  }
}

void q8_0(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  for (Index i = 0; i < 32; i += 8) write_as(block.codes + i, read_as<uint64_t>(bytes + 2 + i) ^ 0x8080808080808080U);
}

// The table holds twice each value, so the scale is 2^(byte - 128). As a bf16, the two smallest are subnormal.
void mxfp4(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  block.scale = static_cast<uint16_t>(bytes[0] < 2 ? 0x20 << bytes[0] : (bytes[0] - 1) << 7);
  unweave<4, 16, 32>(bytes + 1, block.codes);
}

void q2_k(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  unweave<4, 1, 32>(bytes, block.multiples);
  unweave<2, 32, 256>(bytes + 16, block.codes);
  block.scale = read_as<uint16_t>(bytes + 80);
  block.offset = read_as<uint16_t>(bytes + 82);
}

void q3_k(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  unweave<2, 32, 256>(bytes + 32, block.codes);
  unweave<1, 32, 256, 2>(bytes, block.codes);
  unweave<4, 8, 16>(bytes + 96, block.multiples);
  unweave<2, 4, 16, 4>(bytes + 104, block.multiples);
  block.scale = read_as<uint16_t>(bytes + 108);
}

// Q4_K and Q5_K. The first four groups have their 6-bit multiples in whole bytes, whose spare bits complete the rest.
template <bool HasFifthBit>
void q4_k(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  block.offset = read_as<uint16_t>(bytes + 2);
  for (Index group = 0; group < 4; ++group) {
    for (Index factor = 0; factor < 2; ++factor) {
      const int whole = bytes[4 + 4 * factor + group];
      block.multiples[2 * group + factor] = whole & 63;
      block.multiples[8 + 2 * group + factor] = (bytes[12 + group] >> 4 * factor & 15) | whole >> 6 << 4;
    }
  }
  unweave<4, 32, 256>(bytes + (HasFifthBit ? 48 : 16), block.codes);
  if (HasFifthBit) unweave<1, 32, 256, 4>(bytes + 16, block.codes);
}

void q6_k(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  unweave<4, 64, 256>(bytes, block.codes);
  unweave<2, 32, 256, 4>(bytes + 128, block.codes);
  for (Index group = 0; group < 16; ++group) block.multiples[group] = bytes[192 + group] ^ 0x80U;
  block.scale = read_as<uint16_t>(bytes + 208);
}

void iq4_xs(const uint8_t* bytes, const uint8_t* /*codebook*/, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  unweave<4, 1, 8>(bytes + 4, block.multiples);
  unweave<2, 1, 8, 4>(bytes + 2, block.multiples);
  unweave<4, 16, 256>(bytes + 8, block.codes);
}

// In the codebook types, eight weights share a byte of signs. A sign becomes the top bit of its code.
WOQ_INLINE void write_iq2(const uint8_t* codebook, Index entry, uint8_t signs, uint8_t* codes) {
  write_as(codes, read_as<uint64_t>(codebook + 8 * entry) | spread_bits(signs) << 2);
}

WOQ_INLINE void write_iq3(const uint8_t* codebook, Index first, Index second, uint8_t signs, uint8_t* codes) {
  const uint64_t high = read_as<uint32_t>(codebook + 4 * second);
  write_as(codes, read_as<uint32_t>(codebook + 4 * first) | high << 32 | spread_bits(signs) << 3);
}

// Some types store seven signs, and the eighth makes the number of minuses even.
WOQ_INLINE uint8_t with_parity(uint32_t bits) { return (bits & 127) | (std::popcount(bits & 127) & 1) << 7; }

void iq2_xxs(const uint8_t* bytes, const uint8_t* codebook, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  for (Index i = 0; i < 32; ++i) {
    const uint8_t* group = bytes + 2 + i / 4 * 8;
    const auto signs = read_as<uint32_t>(group + 4);
    write_iq2(codebook, group[i % 4], with_parity(signs >> i % 4 * 7), block.codes + 8 * i);
    block.multiples[i / 2] = signs >> 28;
  }
}

void iq2_xs(const uint8_t* bytes, const uint8_t* codebook, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  for (Index i = 0; i < 32; ++i) {
    const auto word = read_as<uint16_t>(bytes + 2 + 2 * i);
    write_iq2(codebook, word & 511, with_parity(word >> 9), block.codes + 8 * i);
  }
  unweave<4, 1, 16>(bytes + 66, block.multiples);
}

void iq2_s(const uint8_t* bytes, const uint8_t* codebook, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  for (Index i = 0; i < 32; ++i) {
    write_iq2(codebook, bytes[2 + i] | (bytes[66 + i / 4] >> i % 4 * 2 & 3) << 8, bytes[34 + i], block.codes + 8 * i);
  }
  unweave<4, 1, 16>(bytes + 74, block.multiples);
}

void iq3_xxs(const uint8_t* bytes, const uint8_t* codebook, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  for (Index i = 0; i < 32; ++i) {
    const auto signs = read_as<uint32_t>(bytes + 66 + i / 4 * 4);
    write_iq3(codebook, bytes[2 + 2 * i], bytes[3 + 2 * i], with_parity(signs >> i % 4 * 7), block.codes + 8 * i);
    block.multiples[i / 4] = signs >> 28;
  }
}

void iq3_s(const uint8_t* bytes, const uint8_t* codebook, Block& block) {
  block.scale = read_as<uint16_t>(bytes);
  const auto entry = [&](Index i) { return bytes[2 + i] | (bytes[66 + i / 8] >> i % 8 & 1) << 8; };
  for (Index i = 0; i < 32; ++i)
    write_iq3(codebook, entry(2 * i), entry(2 * i + 1), bytes[74 + i], block.codes + 8 * i);
  unweave<4, 1, 8>(bytes + 106, block.multiples);
}

constexpr BlockFormat iq4(int multiple_bits) {
  return {
      Coding::kTable4, multiple_bits, 1, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// Returns the format whose codes are these magnitudes, and then their negatives.
template <int Count>
constexpr BlockFormat signed_table(int multiple_bits, float unit, const int (&magnitudes)[Count]) {
  BlockFormat format = {Count == 8 ? Coding::kNarrowTable4 : Coding::kTable3, multiple_bits, unit};
  for (int i = 0; i < Count; ++i) {
    format.table[i] = static_cast<int8_t>(magnitudes[i]);
    format.table[(Count == 8 ? 8 : 4) + i] = static_cast<int8_t>(-magnitudes[i]);
  }
  return format;
}

constexpr BlockFormat kIq2 = signed_table(4, 0.125F, {8, 25, 43});

constexpr GgufType kTypes[] = {
    {"Q4_0", 32, 18, short_block<false, false>, {}, 0, 4},
    {"Q4_1", 32, 20, short_block<true, false>, {Coding::kQ4}},
    {"Q5_0", 32, 22, short_block<false, true>, {Coding::kCentredQ5}},
    {"Q5_1", 32, 24, short_block<true, true>, {Coding::kQ5}},
    {"Q8_0", 32, 34, q8_0, {}, 0, 8},
    {"IQ4_NL", 32, 18, short_block<false, false>, iq4(0)},
    {"MXFP4", 32, 17, mxfp4, signed_table(0, 1, {0, 1, 2, 3, 4, 6, 8, 12}), 0, 0, FloatType::kBf16},
    {"Q2_K", 256, 84, q2_k, {Coding::kQ2, 4}},
    {"Q3_K", 256, 110, q3_k, {Coding::kQ3, 8}},
    {"Q4_K", 256, 144, q4_k<false>, {Coding::kQ4, 8}},
    {"Q5_K", 256, 176, q4_k<true>, {Coding::kQ5, 8}},
    {"Q6_K", 256, 210, q6_k, {Coding::kQ6, 8}},
    {"IQ4_XS", 256, 136, iq4_xs, iq4(8)},
    {"IQ2_XXS", 256, 66, iq2_xxs, kIq2, 2048},
    {"IQ2_XS", 256, 74, iq2_xs, kIq2, 4096},
    {"IQ2_S", 256, 82, iq2_s, kIq2, 8192},
    {"IQ3_XXS", 256, 98, iq3_xxs, signed_table(4, 0.5F, {2, 6, 10, 14, 18, 22, 26, 31}), 1024, 0, FloatType::kFp16, 2},
    {"IQ3_S", 256, 110, iq3_s, signed_table(4, 1, {1, 3, 5, 7, 9, 11, 13, 15}), 2048},
};

}  // namespace

std::span<const GgufType> gguf_types() { return kTypes; }

const GgufType& gguf_type(std::string_view name) {
  const GgufType* found = std::ranges::find(kTypes, name, &GgufType::name);
  if (found == std::end(kTypes)) throw std::invalid_argument("the kernels have no GGUF type " + std::string(name));
  return *found;
}

}  // namespace woq
