// Every usable ISA against doubles. It needs no Python, so it also runs under sanitizers, emulators and models.
#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "check.h"
#include "cpu/dispatch.h"
#include "ops/matmul.h"
#include "pack/bit_stream.h"

namespace woq {
namespace {

struct Shape {
  Index m, n, k, group_size;
};

// Tiny, 2^n +- 1, every row count of a tile, deeper than a slab, taller than a block, per-channel.
constexpr Shape kShapes[] = {{1, 1, 1, 32},     {1, 49, 257, 64},   {2, 15, 31, 32},   {3, 17, 33, 32},
                             {7, 33, 160, 128}, {19, 48, 1100, 96}, {20, 97, 65, 64},  {11, 16, 300, 300},
                             {13, 31, 96, 32},  {17, 5, 704, 352},  {151, 20, 64, 32}, {35, 65, 129, 128},
                             {97, 17, 620, 96}, {2, 224, 40, 32},   {98, 96, 33, 32},  {18, 224, 64, 64}};

struct Case {
  Shape shape;
  int bits;
  bool asym;
  FloatType scale_type;
  bool extreme;  // the largest codes against the largest activations: what would overflow a narrow sum
};

struct Operands {
  std::vector<std::byte> packed, scales;
  std::vector<uint8_t> zeros;
  std::vector<double> values, reach;  // [n, k]: each weight, and (code + zero) * |scale|
  std::vector<float> x, bias;
};

Operands make_operands(const Case& c, std::mt19937& random) {
  const auto [m, n, k, group_size] = c.shape;
  const Index groups = ceil_div(k, group_size);
  const Index row_bytes = packed_row_bytes(k, c.bits);
  const int top = (1 << c.bits) - 1;
  std::normal_distribution<float> normal;
  Operands o;
  o.packed.resize(n * row_bytes);
  o.scales.resize(n * groups * size_of(c.scale_type));
  for (Index i = 0; i < n * groups; ++i) {
    write_float(o.scales.data(), i, c.scale_type, normal(random));
    o.zeros.push_back(c.asym ? random() & top : (top + 1) / 2);
  }
  for (Index row = 0; row < n; ++row) {
    o.bias.push_back(normal(random));
    for (Index i = 0; i < k; ++i) {
      const int code = c.extreme ? (row % 2 == 0 ? top : 0) : static_cast<int>(random() & top);
      for (Index bit = 0, at = i * c.bits; bit < c.bits; ++bit, ++at) {
        o.packed[row * row_bytes + at / 8] |= static_cast<std::byte>((code >> bit & 1) << at % 8);
      }
      const Index group = row * groups + i / group_size;
      const double scale = read_float(o.scales.data(), group, c.scale_type);
      o.values.push_back((code - o.zeros[group]) * scale);
      o.reach.push_back((code + o.zeros[group]) * std::abs(scale));
    }
  }
  // Every block of 32 holds integers that reach the limit, times a power of two. int8 and bf16 both hold those exactly,
  // so all compute types must meet the tolerance of fp32 sums.
  const int limit = int8_limit(c.bits);
  for (Index row = 0; row < m; ++row) {
    for (Index first = 0; first < k; first += kStep) {
      const float unit = std::ldexp(row % 2 == 0 ? 1.0F : -1.0F, static_cast<int>(random() % 4) - 8);
      const Index count = std::min(kStep, k - first);
      const Index peak = static_cast<Index>(random()) % count;
      for (Index i = 0; i < count; ++i) {
        const int value = c.extreme || i == peak ? limit : static_cast<int>(random() % (2 * limit + 1)) - limit;
        o.x.push_back(unit * static_cast<float>(value));
      }
    }
  }
  return o;
}

// Returns the product as it is delivered in halves.
std::vector<float> in_halves(const GemmKernel& kernel, const Operands& o, Index m, const PackedMatrix& weight) {
  const Index n = weight.layout().n;
  std::vector<float> out(m * n);
  Matmul{.kernel = kernel, .team = ThreadTeam(2), .in_halves = true}(
      o.x.data(), m, weight.layout().k, weight, o.bias.data(), [&](const OutputBlock& block) {
        for (Index row = 0; row < block.rows; ++row) {
          float* to = &out[(block.first_row + row) * n + block.first_column];
          std::copy_n(block.data + row * block.stride, block.columns, to);
          std::copy_n(block.second_half + row * block.stride, block.columns, to + n / 2);
        }
      });
  return out;
}

void check_case(const Case& c, std::mt19937& random) {
  const auto [m, n, k, group_size] = c.shape;
  const Operands o = make_operands(c, random);
  const PackedMatrix weight(
      {n, k, c.bits, group_size, c.scale_type, o.packed.data(), o.scales.data(), c.asym ? o.zeros.data() : nullptr},
      ThreadTeam(2));
  std::vector<double> expected(m * n);
  std::vector<double> tolerance(m * n);
  for (Index i = 0; i < m * n; ++i) {
    double size = std::abs(expected[i] = o.bias[i % n]);
    for (Index j = 0; j < k; ++j) {
      expected[i] += o.x[i / n * k + j] * o.values[i % n * k + j];
      size += std::abs(o.x[i / n * k + j]) * o.reach[i % n * k + j];
    }
    tolerance[i] = static_cast<double>(k + 8) * 0x1p-24 * size;
  }
  std::vector<float> of_scalar[kComputeTypes];
  for (const Isa& isa : all_isas()) {
    for (int compute = 0; isa.usable() && compute < kComputeTypes; ++compute) {
      const GemmKernel& kernel = isa.gemm(static_cast<Compute>(compute));
      std::vector<float> out(m * n);
      Matmul{kernel, ThreadTeam(3)}(o.x.data(), m, weight, o.bias.data(), out.data());
      for (Index i = 0; i < m * n; ++i) {
        CHECK(std::abs(out[i] - expected[i]) <= tolerance[i], "%s, compute %d, int%d, %td x %td x %td: %g, not %g",
              std::string(isa.name).c_str(), compute, c.bits, m, n, k, out[i], expected[i]);
      }
      if (isa.name == "scalar") of_scalar[compute] = out;  // it comes first
      CHECK(static_cast<Compute>(compute) == Compute::kBf16 || out == of_scalar[compute],
            "%s, compute %d: not scalar's bits", std::string(isa.name).c_str(), compute);
      CHECK(n % (2 * kPanel) != 0 || in_halves(kernel, o, m, weight) == out, "%s, compute %d: the halves differ",
            std::string(isa.name).c_str(), compute);
      std::vector<float> alone(n);
      Matmul{kernel, ThreadTeam(1)}(&o.x[(m - 1) * k], 1, weight, o.bias.data(), alone.data());
      CHECK(std::equal(alone.begin(), alone.end(), out.end() - n), "%s, compute %d: a row depends on its batch",
            std::string(isa.name).c_str(), compute);
    }
  }
}

}  // namespace
}  // namespace woq

int main() {
  using namespace woq;
  std::mt19937 random(1);
  for (const Shape& shape : kShapes) {
    for (const int bits : {2, 3, 4, 8}) {
      for (const bool asym : {true, false}) {
        for (const FloatType type : {FloatType::kFp32, FloatType::kBf16, FloatType::kFp16}) {
          check_case({shape, bits, asym, type, false}, random);
        }
        check_case({shape, bits, asym, FloatType::kBf16, true}, random);
      }
    }
  }
  for (const Isa& isa : all_isas()) {
    if (isa.usable()) std::printf("checked %s\n", std::string(isa.name).c_str());
  }
}
