// A work-item owns one output of kItemRows rows. It unpacks a step's weights into registers once for all those rows,
// whose activations are the same for its whole sub-group. So there is no local memory, and no barrier.
#include "sycl/unpack.h"

namespace woq::device {
namespace {

using Sums = float[kItemRows];

// 32 activations of one row.
struct FloatBlock {
  float values[32];
};

struct ByteBlock {
  sycl::vec<int8_t, 4> quads[kQuads];
  float scale;
  int sum;
};

// One step of one output.
template <int Bits>
struct Step {
  uint32_t words[Bits];
  float scale = 1;
  int zero = 0;

  Step(const Matrix& weight, int panel, int lane, int step) {
    const uint32_t* from = weight.step_words(panel * int{kLanes}, step) + lane;
#pragma unroll
    for (int word = 0; word < Bits; ++word) words[word] = from[word * kLanes];
    if constexpr (Bits <= 8) {
      const Index grid = weight.grid_index(panel * int{kLanes}, step / weight.group_steps) + lane;
      scale = weight.scale(grid);
      zero = weight.zero(grid);
    }
  }
};

template <int Bits, FloatType Type>
[[gnu::always_inline]] inline void add_step(const Step<Bits>& step, const FloatBlock* blocks, Sums& sums) {
  constexpr int kHeld = 8;  // weights held in registers at a time
#pragma unroll
  for (int first = 0; first < 32; first += kHeld) {
    float weights[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) weights[i] = unpacked<Bits, Type>(step.words, first + i, step.zero) * step.scale;
#pragma unroll
    for (int r = 0; r < kItemRows; ++r) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) sums[r] = sycl::fma(weights[i], blocks[r].values[first + i], sums[r]);
    }
  }
}

// Adds a dot product of four bytes, written in the form that a GPU's compiler turns into one instruction.
inline int add_dot(sycl::vec<uint8_t, 4> codes, sycl::vec<int8_t, 4> values, int sum) {
  return codes[0] * values[0] + codes[1] * values[1] + codes[2] * values[2] + codes[3] * values[3] + sum;
}

template <int Bits, FloatType Type>
[[gnu::always_inline]] inline void add_step(const Step<Bits>& step, const ByteBlock* blocks, Sums& sums) {
  sycl::vec<uint8_t, 4> quads[kQuads];
#pragma unroll
  for (int i = 0; i < 32; ++i) quads[i / 4][i % 4] = static_cast<uint8_t>(code_of(step.words, i));
#pragma unroll
  for (int r = 0; r < kItemRows; ++r) {
    int dot = -step.zero * blocks[r].sum;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) dot = add_dot(quads[quad], blocks[r].quads[quad], dot);
    sums[r] = sycl::fma(static_cast<float>(dot), step.scale * blocks[r].scale, sums[r]);
  }
}

void fill(FloatBlock& block, const float* inputs, int count, Compute compute, float /*limit*/) {
  for (int i = 0; i < 32; ++i) {
    block.values[i] = i >= count ? 0 : compute == Compute::kBf16 ? from_bf16(to_bf16(inputs[i])) : inputs[i];
  }
}

void fill(ByteBlock& block, const float* inputs, int count, Compute /*compute*/, float limit) {
  uint32_t largest = bits_of(kTinyBlock);  // compared as bits, so that NaN reaches the scale
  for (int i = 0; i < count; ++i) largest = larger(largest, bits_of(inputs[i]) & ~kSignBit);
  block = {{}, float_of(largest) / limit, 0};
  for (int i = 0; i < count && largest < kInfinityBits; ++i) {
    block.sum += block.quads[i / 4][i % 4] = static_cast<int8_t>(sycl::rint(inputs[i] * (limit / float_of(largest))));
  }
}

// Converts the activations to [steps][rows] blocks, so that the blocks of one work-item are contiguous.
template <class Block>
const Block* prepare(Device& device, const Product& job, Compute compute, float* scratch) {
  auto* blocks = reinterpret_cast<Block*>(scratch);
  const auto limit = static_cast<float>(int8_limit(job.weight.bits));
  device.queue().parallel_for(sycl::range<2>(job.weight.steps(), job.rows), [=](sycl::item<2> item) {
    const int first = static_cast<int>(item[0]) * 32;
    const float* inputs = job.x + static_cast<Index>(item[1]) * job.weight.k + first;
    fill(blocks[item.get_linear_id()], inputs, smaller(job.weight.k - first, 32), compute, limit);
  });
  return blocks;
}

// Rows past the last are computed from whatever follows in the scratch, and their results are dropped.
template <int Bits, FloatType Type, int SubGroup, class Block>
void launch(Device& device, const Product& job, const Block* blocks) {
  const sycl::range<3> global(ceil_div(job.weight.n, kLanes), ceil_div(job.rows, kItemRows), kLanes);
  const auto kernel = [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
    const int panel = static_cast<int>(item.get_group(0));
    const int first_row = static_cast<int>(item.get_group(1)) * kItemRows;
    const int lane = static_cast<int>(item.get_local_id(2));
    Sums sums = {};
    for (int step = 0; step < job.weight.steps(); ++step) {
      add_step<Bits, Type>(Step<Bits>(job.weight, panel, lane, step), blocks + Index{step} * job.rows + first_row,
                           sums);
    }
    const int output = panel * int{kLanes} + lane;
#pragma unroll
    for (int r = 0; r < kItemRows; ++r) {
      if (output < job.weight.n && first_row + r < job.rows) job.write(first_row + r, output, sums[r]);
    }
  };
  device.queue().parallel_for(sycl::nd_range(global, sycl::range<3>(1, 1, kLanes)), kernel);
}

}  // namespace

void gemm(Device& device, const Product& job, Compute compute, float* scratch) {
  with_sub_group(device.sub_group(), [&](auto size) {
    with_format(job.weight, [&]<int Bits, FloatType Type>() {
      if constexpr (Bits <= 8) {
        if (compute == Compute::kInt8)
          return launch<Bits, Type, size>(device, job, prepare<ByteBlock>(device, job, compute, scratch));
      }
      launch<Bits, Type, size>(device, job, prepare<FloatBlock>(device, job, compute, scratch));
    });
  });
}

}  // namespace woq::device
