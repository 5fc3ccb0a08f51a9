// Calibration's kernels on every usable ISA: the product against float64, and the search against plain rounding.
#include <cmath>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "check.h"
#include "cpu/dispatch.h"
#include "solve/product.h"

namespace woq {
namespace {

std::vector<float> normal_values(Index count, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

void check_product(const Isa& isa, Index m, Index n, Index k, std::mt19937& random) {
  const std::vector<float> a = normal_values(m * k, random);
  const std::vector<float> b = normal_values(k * n, random);  // transposed
  const ThreadTeam team(2);
  std::vector<float> out(m * n, 1);
  Operand({a.data(), m, k, k, 1}, *isa.product(), team)
      .multiply(Operand({b.data(), n, k, 1, n}, *isa.product(), team), out.data(), true, false, team);
  for (Index i = 0; i < m * n; ++i) {
    double expected = 1;
    for (Index j = 0; j < k; ++j) expected += double{a[i / n * k + j]} * b[j * n + i % n];
    CHECK(std::abs(out[i] - expected) < 2e-3 * std::sqrt(k), "%s, depth %td", std::string(isa.name).c_str(), k);
  }
}

// With independent inputs, no weight may end further than a step from its source.
void check_search(const Isa& isa, Grid grid, std::mt19937& random) {
  constexpr Index kRows = 5;
  constexpr Index kColumns = 70;
  constexpr Index kGroups = 3;
  const std::vector<float> weights = normal_values(kRows * kColumns, random);
  std::vector<float> identity(kColumns * kColumns);
  for (Index i = 0; i < kColumns; ++i) identity[i * (kColumns + 1)] = 1;
  const std::vector<float> pivots(kColumns, 1);
  std::vector<int32_t> order(kColumns);
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<uint8_t> codes(kRows * kColumns);
  std::vector<uint8_t> zeros(kRows * kGroups);
  std::vector<float> scales(kRows * kGroups);
  std::vector<float> scratch(search_scratch(kColumns, kGroups));
  const SearchJob job = {
      weights.data(),   kRows, kColumns, identity.data(), order.data(),  identity.data(), pivots.data(), 8, 32, grid,
      FloatType::kBf16, 2,     1,        codes.data(),    scales.data(), zeros.data()};
  isa.search()(job, 0, isa.row_ops(), scratch.data());
  for (Index i = 0; i < kRows * kColumns; ++i) {
    const Index group = i / kColumns * kGroups + i % kColumns / 32;
    const float value = static_cast<float>(codes[i] - zeros[group]) * scales[group];
    CHECK(std::abs(value - weights[i]) < 0.04F, "%s", std::string(isa.name).c_str());
  }
}

// The same for a grid of GGUF's: Q5_K's.
void check_block_search(const Isa& isa, bool feedback, std::mt19937& random) {
  constexpr Index kRows = 5;
  constexpr Index kColumns = 512;
  const std::vector<float> weights = normal_values(kRows * kColumns, random);
  std::vector<float> identity(kColumns * kColumns);
  for (Index i = 0; i < kColumns; ++i) identity[i * (kColumns + 1)] = 1;
  const std::vector<float> pivots(kColumns, 1);
  std::vector<int32_t> order(kColumns);
  std::iota(order.rbegin(), order.rend(), 0);
  std::vector<int8_t> levels(weights.size());
  std::vector<int8_t> multiples(weights.size() / 32);
  std::vector<int8_t> floor_multiples(multiples.size());
  std::vector<float> steps(weights.size() / 256);
  std::vector<float> floor_steps(steps.size());
  std::vector<float> scratch(block_search_scratch(kColumns, kColumns / 256));
  const BlockSearchJob job = {weights.data(),
                              kRows,
                              kColumns,
                              feedback ? order.data() : nullptr,
                              identity.data(),
                              pivots.data(),
                              {256, 32, 0, 31, nullptr, 0, 63, true},
                              4,
                              levels.data(),
                              multiples.data(),
                              floor_multiples.data(),
                              steps.data(),
                              floor_steps.data()};
  isa.search_blocks()(job, 0, isa.row_ops(), scratch.data());
  for (Index i = 0; i < kRows * kColumns; ++i) {
    const float value = steps[i / 256] * static_cast<float>(multiples[i / 32] * levels[i]) -
                        floor_steps[i / 256] * static_cast<float>(floor_multiples[i / 32]);
    CHECK(std::abs(value - weights[i]) < 0.25F, "%s", std::string(isa.name).c_str());
  }
}

}  // namespace
}  // namespace woq

int main() {
  using namespace woq;
  std::mt19937 random(3);
  for (const Isa& isa : all_isas()) {
    if (!isa.usable()) continue;
    for (const Grid grid : {Grid::kAsym, Grid::kSymFull, Grid::kSymRestricted}) check_search(isa, grid, random);
    for (const bool feedback : {false, true}) check_block_search(isa, feedback, random);
    if (isa.product() == nullptr) continue;
    for (const Index k : {1, 31, 256, 530}) check_product(isa, 19, 67, k, random);
  }
}
