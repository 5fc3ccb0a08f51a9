// Weights on the device, and their products.
//
// A weight keeps the file's bit stream, cut so that neighbouring work-items read neighbouring words. Outputs lie in
// panels of 32, and inputs in steps of 32, which take exactly `bits` words:
//
//   words  [panel][step][bits][32 outputs]      scales, zeros  [panel][group][32 outputs]
//
// An unquantized weight is the same stream with 16 or 32 bits to a value, and no scales. A work-item owns an output, so
// all the work-items of a sub-group need the same activations.
#pragma once

#include "cpu/kernel.h"
#include "sycl/device.h"

namespace woq::device {

constexpr Index kLanes = 32;
constexpr int kItemRows = 16;  // the rows that each work-item of a GEMM computes

// Returns how many floats of scratch a product needs besides its input and its output.
constexpr Index scratch_floats(Index rows, Index k) { return rows * round_up(k, 32) + Index{32} * kItemRows; }

// Consecutive outputs of a weight, as the kernels see them.
struct Matrix {
  const uint32_t* words;
  const std::byte* scales;
  const uint8_t* zeros;  // null for sym
  const float* bias;     // or null
  int n, k, bits;
  int group_steps, groups;
  FloatType type;  // the type of the scales, or of an unquantized weight's values

  [[nodiscard]] int steps() const { return (k + 31) / 32; }
  [[nodiscard]] const uint32_t* step_words(int output, int step) const {
    return words + (Index{output} / kLanes * steps() + step) * bits * kLanes + output % kLanes;
  }
  [[nodiscard]] Index grid_index(int output, int group) const {
    return (Index{output} / kLanes * groups + group) * kLanes + output % kLanes;
  }
  [[nodiscard]] float scale(Index index) const {
    if (type == FloatType::kFp32) return reinterpret_cast<const float*>(scales)[index];
    return widened(reinterpret_cast<const uint16_t*>(scales)[index], type);
  }
  [[nodiscard]] int zero(Index index) const { return zeros == nullptr ? 1 << (bits - 1) : zeros[index]; }

  static float widened(uint16_t half, FloatType type) {
    return type == FloatType::kBf16 ? from_bf16(half) : from_fp16(half);
  }
};

// A linear layer, or an embedding table. The outputs of its parts are concatenated.
class Linear {
 public:
  struct Part {
    Matrix matrix;
    std::vector<std::shared_ptr<const void>> memory;
  };

  // `compute` is what activations are rounded to. The arithmetic is fp32, except in a GEMM of int8.
  Linear(std::shared_ptr<Device> device, std::vector<Part> parts, Compute compute);

  [[nodiscard]] Index inputs() const { return parts_.front().matrix.k; }
  [[nodiscard]] Index outputs() const { return outputs_; }
  [[nodiscard]] Device& device() const { return *device_; }

  // Writes the product to out[rows, outputs], or adds it there if `accumulate` is set.
  void apply(const float* x, Index rows, float* out, bool accumulate, float* scratch) const;

  // out[count, inputs] = the rows indices[i] + offset.
  void look_up(const int32_t* indices, Index count, Index offset, float* out) const;

 private:
  std::shared_ptr<Device> device_;
  std::vector<Part> parts_;
  Compute compute_;
  Index outputs_ = 0;
};

struct Product {
  Matrix weight;
  const float* x;  // [rows, k]
  int rows;
  float* out;
  Index out_stride;
  bool accumulate;

  void write(int row, int output, float sum) const {
    float& to = out[row * out_stride + output];
    to = sum + (weight.bias == nullptr ? 0.0F : weight.bias[output]) + (accumulate ? to : 0.0F);
  }
};

// The product for a few rows: the weights are unpacked in registers as they are read.
void gemv(Device& device, const Product& job);

// The product for many rows. In int8 compute it takes dot products of bytes.
void gemm(Device& device, const Product& job, Compute compute, float* scratch);

}  // namespace woq::device
