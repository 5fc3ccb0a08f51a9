// The decoder on every usable ISA, against the scalar one, which the Python tests hold to transformers.
#include "decoder/decoder.h"

#include <cmath>
#include <random>

#include "check.h"
#include "cpu/dispatch.h"
#include "decoder/check.h"
#include "ops/cpu_ops.h"

namespace {
std::atomic<long> allocations = 0;
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
[[gnu::noinline]] void* operator new(size_t bytes) { return ++allocations, std::malloc(bytes); }
[[gnu::noinline]] void* operator new(size_t bytes, std::align_val_t alignment) {
  const auto unit = static_cast<size_t>(alignment);
  return ++allocations, std::aligned_alloc(unit, (bytes + unit - 1) / unit * unit);
}
#endif

namespace woq {
namespace {

constexpr Shape kShape = {.width = 40, .heads = 6, .kv_heads = 2, .head_size = 24, .mlp_width = 72};
constexpr Index kVocabulary = 50;
constexpr Index kTokens = 300;  // more than a chunk of rows, and than two chunks of keys

Model<CpuOps> make_model(const Isa& isa, Activation activation) {
  std::mt19937 random(3);
  std::normal_distribution<float> normal(0, 0.2F);
  const auto floats = [&](Index count, float mean) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + normal(random);
    return values;
  };
  const auto norm = [&](Index width) {
    return std::make_shared<CpuOps::Norm>(floats(width, 1), floats(width, 0), 1e-5F, width == 40);
  };
  // Half of it packed, and half left as floats.
  const auto linear = [&](Index n, Index k, FloatType type) {
    std::vector<std::byte> codes(n * k * 4);
    for (std::byte& code : codes) code = static_cast<std::byte>(random());
    const std::vector<float> scales(n, 0.04F);
    auto result = std::make_shared<Linear>();
    const StoredWeight stored = {
        n / 2, k, 4, k, FloatType::kFp32, codes.data(), reinterpret_cast<const std::byte*>(scales.data()), nullptr};
    result->append(std::make_shared<PackedMatrix>(stored, ThreadTeam(1)), isa.gemm(Compute::kFp32), floats(n / 2, 0));
    for (Index i = 0; i < n * k / 2; ++i) write_float(codes.data(), i, type, normal(random));
    result->append(std::make_shared<DenseMatrix>(codes.data(), n / 2, k, type, ThreadTeam(1)), {});
    return result;
  };
  Model<CpuOps> model = {kShape,
                         true,
                         activation,
                         true,
                         floats(12, 0),
                         1,
                         linear(kVocabulary, 40, FloatType::kFp16),
                         {},
                         {},
                         {},
                         0,
                         {},
                         norm(40),
                         linear(kVocabulary, 40, FloatType::kBf16)};
  for (const Index window : {0, 70}) {
    model.layers.push_back({norm(40), linear(kShape.qkv_width(), 40, FloatType::kBf16), norm(24), norm(24), 0.2F,
                            window, linear(40, kShape.query_width(), FloatType::kFp32), norm(40),
                            linear(144, 40, FloatType::kFp16), linear(40, 72, FloatType::kFp32)});
  }
  check_model(model);
  return model;
}

// The first `prefill` tokens at once, then one at a time.
std::vector<float> run(const Isa& isa, Activation activation, FloatType cache_type, int threads, Index prefill) {
  Decoder<CpuOps> decoder(make_model(isa, activation), CpuOps(isa.row_ops(), threads));
  KvCache cache({2, kShape.kv_heads, kShape.head_size, cache_type}, kTokens);
  std::vector<int32_t> tokens(kTokens);
  for (Index i = 0; i < kTokens; ++i) tokens[i] = static_cast<int32_t>(i * i % kVocabulary);
  std::vector<float> hidden(kTokens * 40);
  std::vector<float> logits(kTokens * kVocabulary);
  for (Index done = 0, count = prefill; done < kTokens; done += count, count = 1) {
    const long before = allocations;
    const Decoder<CpuOps>::Request request = {&cache, std::span(tokens).subspan(done, count), count};
    decoder.forward({&request, 1}, &hidden[done * 40], [] {});
    decoder.logits(&hidden[done * 40], count, &logits[done * kVocabulary]);
    CHECK(threads > 1 || done <= prefill || allocations == before, "token %td allocated", done);
  }
  return logits;
}

}  // namespace
}  // namespace woq

int main() {
  using namespace woq;
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu, Activation::kRelu}) {
    const FloatType cache_type = activation == Activation::kSilu ? FloatType::kFp16 : FloatType::kFp32;
    const std::vector<float> expected = run(usable_isa("scalar"), activation, FloatType::kFp32, 1, kTokens);
    for (const Isa& isa : all_isas()) {
      if (!isa.usable()) continue;
      const std::string name(isa.name);
      const std::vector<float> whole = run(isa, activation, cache_type, 3, kTokens);
      for (size_t i = 0; i < whole.size(); ++i) {
        CHECK(std::abs(whole[i] - expected[i]) < (cache_type == FloatType::kFp16 ? 2e-2 : 1e-4), "%s: %g, not %g",
              name.c_str(), whole[i], expected[i]);
      }
      CHECK(run(isa, activation, cache_type, activation == Activation::kGelu ? 2 : 1, 100) == whole,
            "%s: decoding differs from prefill", name.c_str());
    }
  }
}
