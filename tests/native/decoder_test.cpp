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

using M = Model<CpuOps>;

constexpr Heads kHeads = {.queries = 6, .keys = 2, .size = 24};
constexpr Index kVocabulary = 50;
constexpr Index kTokens = 300;  // more than a chunk of rows, and than two chunks of keys

// Of all the logits below. Every compiler, system and CPU must give this: a change to it moves users' exact locks.
constexpr uint64_t kDigest = 0x2ab7f30c356dc1daU;

Model<CpuOps> make_model(const Isa& isa, Activation activation, Compute compute, bool is_hybrid) {
  std::mt19937 random(3);
  // The standard fixes the generator's numbers, and not its distributions'.
  const auto noise = [&] { return static_cast<float>(static_cast<int>(random() % 65536) - 32768) * 1e-5F; };
  const auto floats = [&](Index count, float mean) {
    std::vector<float> values(count);
    for (float& value : values) value = mean + noise();
    return values;
  };
  const auto norm = [&](Index width) {
    std::vector<float> weight = floats(width, 1);  // drawn first, whatever the compiler's order of arguments
    return std::make_shared<CpuOps::Norm>(std::move(weight), floats(width, 0), 1e-5F, width == 40);
  };
  // Returns a linear with `n` packed outputs, whose codes are the start of `codes`.
  const auto packed = [&](Index n, Index k, std::vector<std::byte>& codes) {
    for (std::byte& code : codes) code = static_cast<std::byte>(random());
    const std::vector<float> scales(n, 0.04F);
    auto result = std::make_shared<Linear>();
    const StoredWeight stored = {
        n, k, 4, k, FloatType::kFp32, codes.data(), reinterpret_cast<const std::byte*>(scales.data()), nullptr};
    result->append(std::make_shared<PackedMatrix>(stored, ThreadTeam(1)), isa.gemm(compute), floats(n, 0));
    return result;
  };
  // Half of it packed, and half left as floats.
  const auto linear = [&](Index n, Index k, FloatType type) {
    std::vector<std::byte> codes(n * k * 4);
    auto result = packed(n / 2, k, codes);
    for (Index i = 0; i < n * k / 2; ++i) write_float(codes.data(), i, type, noise());
    result->append(std::make_shared<DenseMatrix>(codes.data(), n / 2, k, type, ThreadTeam(1)), {});
    return result;
  };
  M model;
  model.width = 40;
  model.activation = activation;
  model.ropes = {{floats(12, 0), {}, 1}};
  model.embedding = linear(kVocabulary, 40, FloatType::kFp16);
  model.final_norm = norm(40);
  model.head = linear(kVocabulary, 40, FloatType::kBf16);
  const auto mlp = [&] { return M::Mlp{linear(144, 40, FloatType::kFp16), linear(40, 72, FloatType::kFp32)}; };
  const auto add_layer = [&](auto mixer, const auto& finish_mixer) -> M::Layer& {
    M::Layer& layer = model.layers.emplace_back();
    layer.mixer_norm = norm(40);
    layer.mixer_in = linear(mixer.inputs(), 40, FloatType::kBf16);
    finish_mixer(mixer);
    layer.mixer_out = linear(40, mixer.outputs(), FloatType::kFp32);
    layer.mixer = mixer;
    layer.mlp_norm = norm(40);
    layer.mlp = mlp();
    return layer;
  };
  for (const Index window : {0, 70}) {
    M::Attention attention;
    attention.heads = kHeads;
    attention.gated = is_hybrid;
    add_layer(attention, [&](M::Attention& mixer) {
      mixer.query_norm = norm(24);
      mixer.key_norm = norm(24);
      mixer.rope = 0;
      mixer.score_scale = 0.2F;
      mixer.window = window;
      mixer.sinks = floats(is_hybrid ? 6 : 0, 0);
    });
  }
  if (is_hybrid) {
    const auto whole = [](const auto&) {};
    add_layer(M::GatedConvolution{{3, floats(120, 0), floats(40, 0)}}, whole).after_mlp_norm = norm(40);
    const M::DeltaNet net = {
        1,        24,       2,        40,           false,       {4, floats(512, 0), floats(128, 0)},
        norm(24), norm(24), norm(40), floats(2, 1), floats(2, 0)};
    M::Layer& layer = add_layer(net, [](M::DeltaNet& mixer) {
      auto unit = std::make_shared<CpuOps::Norm>(std::vector<float>(24, 0.2F), std::vector<float>(24), 1e-6F, false);
      mixer.key_norm = unit;  // longer keys would make the state grow
    });
    layer.mlp = {};
    layer.experts = {
        linear(14, 40, FloatType::kFp32), {}, 3, false, floats(14, 1), nullptr, nullptr, nullptr, nullptr, nullptr};
    while (layer.experts.mlps.size() < 14) layer.experts.mlps.push_back(mlp());
    std::vector<std::byte> codes(Index{160} * 40);
    model.layers[0].mlp = {packed(160, 40, codes), linear(40, 80, FloatType::kFp32)};
    CHECK(model.layers[0].mlp.up->can_gate(), "no MLP of %zu is gated in its product", model.layers.size());
    model.logit_cap = 3;
  }
  check_model(model);
  return model;
}

// The first `prefill` tokens at once, then one at a time.
std::vector<float> run(const Isa& isa, Activation activation, int threads, Index prefill, bool is_hybrid = false) {
  const bool exact = activation == Activation::kGelu || activation == Activation::kRelu;
  const FloatType cache_type = exact ? FloatType::kFp32 : is_hybrid ? FloatType::kByte : FloatType::kFp16;
  Decoder<CpuOps> decoder(make_model(isa, activation, exact ? Compute::kFp32 : Compute::kInt8, is_hybrid),
                          CpuOps(isa.row_ops(), threads));
  KvCache cache(cache_format(decoder.model(), cache_type), kTokens);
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
  uint64_t digest = 0;
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh, Activation::kGelu, Activation::kRelu}) {
    const std::vector<float> expected = run(usable_isa("scalar"), activation, 1, kTokens);
    for (const float logit : expected) digest = (digest ^ bits_of(logit)) * 0x100000001b3U;
    for (const Isa& isa : all_isas()) {
      if (!isa.usable()) continue;
      const std::string name(isa.name);
      CHECK(run(isa, activation, 3, kTokens) == expected, "%s: its bits differ from scalar's", name.c_str());
      CHECK(run(isa, activation, activation == Activation::kGelu ? 2 : 1, 100) == expected,
            "%s: decoding differs from prefill", name.c_str());
    }
  }
  const std::vector<float> hybrid = run(usable_isa("scalar"), Activation::kClampedSilu, 1, kTokens, true);
  CHECK(std::ranges::all_of(hybrid, [](float logit) { return std::isfinite(logit); }), "a hybrid's logits are NaN");
  for (const Isa& isa : all_isas()) {
    if (!isa.usable()) continue;
    for (const int threads : {1, 3}) {
      CHECK(run(isa, Activation::kClampedSilu, threads, 100, true) == hybrid,
            "%s: experts or recurrences differ from scalar's", std::string(isa.name).c_str());
    }
  }
  CHECK(digest == kDigest, "the logits' digest is %#llx", static_cast<unsigned long long>(digest));
}
