// GGUF's quantized types: the only code that knows how a file's block is laid out.
#pragma once

#include <span>
#include <string_view>

#include "pack/block_format.h"

namespace woq {

constexpr Index kLongBlock = 256;

// The fields of one block, in the order of its weights.
struct Block {
  uint8_t codes[kLongBlock];
  uint8_t multiples[2 * kLongBlock / 16];  // each group's scale, and then its offset if it has one
  uint16_t scale, offset;                  // as 16-bit floats
};

struct GgufType {
  std::string_view name;
  Index block_size, block_bytes;
  // Reads exactly block_bytes, which may have any values. `codebook` has a code for each of its magnitudes.
  void (*decode)(const uint8_t* bytes, const uint8_t* codebook, Block& block);
  BlockFormat format;
  Index codebook_size = 0;  // the number of magnitudes in the type's codebook
  int symmetric_bits = 0;   // if not 0, the type is a checkpoint's symmetric scheme of this width, and has no format
  FloatType scale_type = FloatType::kFp16;
  int common_factor = 1;  // The codebook's magnitudes are the table's times this. Narrower values multiply faster.
};

std::span<const GgufType> gguf_types();

// Throws std::invalid_argument if there is none of this name.
const GgufType& gguf_type(std::string_view name);

}  // namespace woq
