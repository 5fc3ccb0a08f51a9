// Every usable ISA must write the scalar one's bytes, which the Python tests hold to NumPy's.
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "base/thread_team.h"
#include "check.h"
#include "cpu/dispatch.h"
#include "pack/bit_stream.h"

namespace woq {
namespace {

std::vector<std::byte> rounded(RoundJob job, const Isa& isa, int threads) {
  const Index groups = job.n * ceil_div(job.k, job.group_size);
  const Index packed_bytes = job.n * packed_row_bytes(job.k, job.bits);
  std::vector<std::byte> bytes(packed_bytes + groups * 5);
  job.packed = bytes.data();
  job.scales = bytes.data() + packed_bytes;
  job.zeros = reinterpret_cast<uint8_t*>(bytes.data() + packed_bytes + groups * 4);
  CHECK(round_to_nearest(job, isa.round_row(), ThreadTeam(threads)) == RoundStatus::kOk, "finite weights were refused");
  return bytes;
}

void check_half_floats() {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const auto half = static_cast<uint16_t>(bits);
    CHECK(std::isnan(from_fp16(half)) || to_fp16(from_fp16(half)) == half, "fp16 %x", bits);
    CHECK(std::isnan(from_bf16(half)) || to_bf16(from_bf16(half)) == half, "bf16 %x", bits);
  }
}

}  // namespace
}  // namespace woq

int main() {
  using namespace woq;
  check_half_floats();
  constexpr FloatType kTypes[] = {FloatType::kFp32, FloatType::kBf16, FloatType::kFp16};
  constexpr Index kRows = 37;
  std::mt19937 random(2);
  std::normal_distribution<float> normal;
  for (const Index k : {1, 33, 200}) {
    for (const FloatType weight_type : kTypes) {
      std::vector<std::byte> weights(kRows * k * size_of(weight_type));
      for (Index i = 0; i < kRows * k; ++i) write_float(weights.data(), i, weight_type, normal(random));
      for (const int bits : {2, 3, 4, 8}) {
        for (const Grid grid : {Grid::kAsym, Grid::kSymFull, Grid::kSymRestricted}) {
          for (const FloatType scale_type : kTypes) {
            const RoundJob job = {weights.data(), weight_type, kRows, k, bits, 64, grid, scale_type, {}, {}, {}};
            const auto expected = rounded(job, usable_isa("scalar"), 1);
            for (const Isa& isa : all_isas()) {
              CHECK(!isa.usable() || rounded(job, isa, 3) == expected, "%s, int%d", std::string(isa.name).c_str(),
                    bits);
            }
          }
        }
      }
    }
  }
}
