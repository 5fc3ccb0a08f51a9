// Fuzzes what reads a GGUF's blocks and saved panels, and checks every usable ISA on each type. Every input is a heap
// block of its exact size, so that the address sanitizer sees any read past it.
#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "check.h"
#include "cpu/dispatch.h"
#include "ops/linear.h"
#include "ops/matmul.h"

namespace woq {
namespace {

std::vector<uint8_t> random_bytes(Index count, std::mt19937& random) {
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  return bytes;
}

// The real codebooks belong to the gguf package. Any entries made of the type's magnitudes serve here.
std::vector<uint8_t> random_codebook(const GgufType& type, std::mt19937& random) {
  std::vector<uint8_t> codebook = random_bytes(type.codebook_size, random);
  const int magnitudes = type.format.coding == Coding::kTable3 ? 3 : 8;
  for (uint8_t& value : codebook) value = type.format.table[value % magnitudes] * type.common_factor;
  return codebook;
}

std::vector<float> values_of(const PackedMatrix& weight) {
  const Layout& layout = weight.layout();
  std::vector<float> values(layout.n * layout.k);
  for (Index row = 0; row < layout.n; ++row) weight.read_row(row, &values[row * layout.k]);
  return values;
}

// Returns blocks whose weights are neither huge nor NaN. Extreme ones have the same byte nearly everywhere, which gives
// the largest codes that could overflow a narrow sum.
std::vector<uint8_t> finite_blocks(const GgufType& type, const std::vector<uint8_t>& codebook, Index count,
                                   bool extreme, std::mt19937& random) {
  std::vector<uint8_t> blocks;
  while (std::ssize(blocks) < count * type.block_bytes) {
    std::vector<uint8_t> bytes = random_bytes(type.block_bytes, random);
    const uint8_t same = std::array<uint8_t, 3>{0x00, 0x77, 0xff}[random() % 3];
    for (Index i = 4; extreme && i + 4 < type.block_bytes; ++i) bytes[i] = same;
    Block block = {};
    type.decode(bytes.data(), codebook.data(), block);
    if (std::abs(read_float(&block.scale, 0, type.scale_type)) < 1e3F && std::abs(from_fp16(block.offset)) < 1e3F) {
      blocks.insert(blocks.end(), bytes.begin(), bytes.end());
    }
  }
  return blocks;
}

void check_product(const GgufType& type, Index m, Index n, Index blocks, bool extreme, std::mt19937& random) {
  const Index k = blocks * type.block_size;
  const std::vector<uint8_t> codebook = random_codebook(type, random);
  const std::vector<uint8_t> bytes = finite_blocks(type, codebook, n * blocks, extreme, random);
  const PackedMatrix weight({type, n, bytes, codebook}, ThreadTeam(2));
  const std::vector<float> values = values_of(weight);
  // These integers reach the limit in every step, so int8 and bf16 hold them exactly.
  const int limit = weight.layout().int8_limit;
  std::vector<float> x(m * k);
  for (Index i = 0; i < m * k; ++i)
    x[i] = static_cast<float>(extreme || i % kStep == 5 ? (i / k % 2 == 0 ? limit : -limit)
                                                        : static_cast<int>(random() % (2 * limit + 1)) - limit);
  std::vector<double> expected(m * n);
  std::vector<double> tolerance(m * n);
  for (Index i = 0; i < m * n; ++i) {
    for (Index j = 0; j < k; ++j) {
      expected[i] += double{x[i / n * k + j]} * values[i % n * k + j];
      tolerance[i] += 127 * 0x1p-15 * std::abs(values[i % n * k + j]) + 1e-30;
    }
  }
  std::vector<float> of_scalar[kComputeTypes];
  for (const Isa& isa : all_isas()) {
    for (int compute = 0; isa.usable() && compute < kComputeTypes; ++compute) {
      const std::string path =
          std::string(type.name) + " on " + std::string(isa.name) + ", compute " + std::to_string(compute);
      const GemmKernel& kernel = isa.gemm(static_cast<Compute>(compute));
      std::vector<float> out(m * n);
      Matmul{kernel, ThreadTeam(2)}(x.data(), m, weight, nullptr, out.data());
      for (Index i = 0; i < m * n; ++i) {
        CHECK(std::abs(out[i] - expected[i]) <= tolerance[i], "%s, %td x %td x %td: %g, not %g", path.c_str(), m, n, k,
              out[i], expected[i]);
      }
      if (isa.name == "scalar") of_scalar[compute] = out;  // it comes first
      CHECK((static_cast<Compute>(compute) == Compute::kBf16 && type.symmetric_bits != 0) || out == of_scalar[compute],
            "%s: not scalar's bits", path.c_str());
    }
  }
}

// Reads all of a matrix on one ISA. Its values may be anything.
template <class Matrix>
void use(Matrix matrix, std::mt19937& random) {
  const Isa* isa = nullptr;
  do isa = &all_isas()[random() % all_isas().size()];
  while (!isa->usable());
  Linear linear;
  if constexpr (std::is_same_v<Matrix, PackedMatrix>) {
    linear.append(std::make_shared<Matrix>(std::move(matrix)),
                  isa->gemm(static_cast<Compute>(random() % kComputeTypes)), {});
  } else {
    linear.append(std::make_shared<Matrix>(std::move(matrix)), {});
  }
  const Index m = random() % 4 == 0 ? 9 : 1;
  std::vector<float> x(m * linear.inputs(), 1);
  std::vector<float> out(m * linear.outputs());
  linear.apply(x.data(), m, out.data(), false, isa->row_ops(), ThreadTeam(1));
  linear.read_row(linear.outputs() - 1, x.data());
}

// Returns whether `body` accepted its input.
template <class Body>
bool accepts(const Body& body) {
  try {
    body();
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

void fuzz(const GgufType& type, std::mt19937& random) {
  const auto below = [&](Index limit) { return static_cast<Index>(random()) % limit; };
  const Index n = 1 + below(20);
  const Index size = n * (1 + below(2)) * type.block_bytes;
  const std::vector<uint8_t> codebook = random_codebook(type, random);
  const std::vector<uint8_t> cut = random_bytes(size - 1 - below(type.block_bytes - 1), random);
  CHECK(!accepts([&] { PackedMatrix({type, n, cut, codebook}, ThreadTeam(1)); }), "a cut block was accepted");
  const std::vector<uint8_t> bytes = random_bytes(size, random);
  PackedMatrix weight({type, n, bytes, codebook}, ThreadTeam(1));

  const std::vector<uint8_t> panels = random_bytes(weight.bytes(), random);
  const SavedPanels saved = {std::as_bytes(std::span(panels)), nullptr};
  use(PackedMatrix(weight.form(), saved), random);
  for (int trial = 0; trial < 40; ++trial) {
    auto fields = std::bit_cast<std::array<Index, sizeof(Form) / sizeof(Index)>>(weight.form());
    for (Index changes = 1 + below(3); changes > 0; --changes) {
      Index& field = fields[below(std::ssize(fields))];
      const Index choices[] = {below(24) - 2, field / 2, below(1000), kLongestSide, PTRDIFF_MAX, PTRDIFF_MIN};
      field = choices[below(std::ssize(choices))];
    }
    const auto form = std::bit_cast<Form>(fields);
    accepts([&] {
      form.kind == Form::kDense ? use(DenseMatrix(form, saved), random) : use(PackedMatrix(form, saved), random);
    });
  }
  use(std::move(weight), random);
}

}  // namespace
}  // namespace woq

int main() {
  using namespace woq;
  std::mt19937 random(1);
  for (const GgufType& type : gguf_types()) {
    const Index deep = type.block_size == kLongBlock ? 5 : 35;  // deeper than any slab
    check_product(type, 1, 49, 2, false, random);
    check_product(type, 17, 3, deep, false, random);
    for (const Index m : {2, 7, 19}) check_product(type, m, 17, 1, m != 7, random);
    for (int round = 0; round < 10; ++round) fuzz(type, random);
  }
  check_product(gguf_type("Q4_K"), 97, 2, 1, false, random);  // enough rows for AMX
  std::printf("checked %zu types\n", gguf_types().size());
}
