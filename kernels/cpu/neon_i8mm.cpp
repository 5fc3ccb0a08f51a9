// usmmla multiplies 2 outputs x 8 inputs by 2 rows x 8 inputs: twice the work of one sdot.
#include "cpu/gemm_int8.h"
#include "cpu/vec_neon.h"

namespace woq {
namespace {

using SdotStep = DotStep<Neon, NeonDot>;

struct MatrixStep : SdotStep {
  // Two quads become eight registers, each with 8 inputs of two outputs: outputs 4i, 4i + 1 in register i of the
  // first quad's line, and 4i + 2, 4i + 3 in that of the second's.
  template <class Format, class Reader, class Append>
  static WOQ_INLINE void expand(const Reader& weights, const Append& append) {
    Neon::Ints quads[kQuads];
    int count = 0;
    SdotStep::expand<Format>(weights, [&](const Neon::Ints& quad) WOQ_LAMBDA_INLINE { quads[count++] = quad; });
    WOQ_UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
      append(Neon::each<Neon::Ints>([&](int i) { return vzip1q_u32(quads[quad].at[i], quads[quad + 1].at[i]); }));
      append(Neon::each<Neon::Ints>([&](int i) { return vzip2q_u32(quads[quad].at[i], quads[quad + 1].at[i]); }));
    }
  }

  // sums[pair of rows][line][i] holds {output 0 row 0, output 0 row 1, output 1 row 0, output 1 row 1}.
  template <int Rows, int First = 0, int Count = kQuads, class Reader>
  static WOQ_INLINE void add(int32x4_t (*sums)[2][4], const Reader& weights, const Int8Block* blocks) {
    repeat<Count>([&](auto quad) WOQ_LAMBDA_INLINE {
      constexpr int kQuad = First + decltype(quad)::kValue;
      const Neon::Ints codes = weights.template quad<kQuad>(0);
      WOQ_UNROLL for (int r = 0; r < Rows; r += 2) {
        const int8x16_t pair = vcombine_s8(vld1_s8(blocks[r].values + kQuad / 2 * 8),
                                           vld1_s8(blocks[smaller(r + 1, Rows - 1)].values + kQuad / 2 * 8));
        int32x4_t* line = sums[r / 2][kQuad % 2];
        WOQ_UNROLL for (int i = 0; i < 4; ++i) line[i] = vusmmlaq_s32(line[i], vreinterpretq_u8_u32(codes.at[i]), pair);
      }
    });
  }

  template <class Part, int Rows, int Panels, class Reader, class Use>
  static WOQ_INLINE void run(const Reader& weights, const Int8Block* blocks, const Use& use) {
    static_assert(Panels == 1);
    int32x4_t sums[(Rows + 1) / 2][2][4] = {};
    add<Rows, Part::kFirst, Part::kCount>(sums, weights, blocks);
    WOQ_UNROLL for (int r = 0; r < Rows; ++r) {
      const int32x4_t* first = sums[r / 2][0];
      const int32x4_t* second = sums[r / 2][1];
      use(r, 0, Neon::each<Neon::Ints>([&](int i) {
            const int32x4_t dots = r % 2 == 0 ? vuzp1q_s32(first[i], second[i]) : vuzp2q_s32(first[i], second[i]);
            return vreinterpretq_u32_s32(vaddq_s32(dots, vdupq_n_s32(Part::start(blocks[r]))));
          }));
    }
  }

  template <int Rows, int Panels>
  static int64_t peak(Index rounds, std::byte* data) {
    int32x4_t sums[Rows / 2][2][4] = {};
    for (Index round = 0; round < rounds; ++round) {
      const std::byte* at = data + (round & 1) * kLine;
      add<Rows>(sums, ExpandedReader<Neon, 1>{at}, reinterpret_cast<const Int8Block*>(at));
    }
    std::memcpy(data, sums, sizeof sums);
    return 2 * kPanel * kStep * Rows * rounds;
  }
};

}  // namespace

extern const Kernels kNeonI8mmKernels = {.int8 = &kInt8Kernel<Int8Gemm<Neon, SdotStep, 4, 1, 32, MatrixStep>>};

}  // namespace woq
