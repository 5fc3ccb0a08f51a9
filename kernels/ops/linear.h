#pragma once

#include <memory>
#include <vector>

#include "ops/matmul.h"
#include "pack/dense_matrix.h"

namespace woq {

// A linear layer, or an embedding table. Weights that share an input and a scheme arrive fused as one part. Weights
// that differ in scheme, or are floats, are separate parts, whose outputs are concatenated.
class Linear {
 public:
  // `bias` has a value for each output, or none.
  void append(std::shared_ptr<const PackedMatrix> weight, const GemmKernel& kernel, std::vector<float> bias,
              bool two_terms = false);
  void append(std::shared_ptr<const DenseMatrix> weight, std::vector<float> bias);

  [[nodiscard]] Index inputs() const { return inputs_; }
  [[nodiscard]] Index outputs() const { return outputs_; }

  // Writes the product to out[rows, outputs], or adds it there if `accumulate` is set.
  void apply(const float* x, Index rows, float* out, bool accumulate, const RowOps& ops, const ThreadTeam& team) const;

  // Writes activation(the first half of the outputs) * (the second half) to out[rows, outputs / 2], while both are in
  // the CPU's cache. It may be called only if can_gate().
  void apply_gated(const float* x, Index rows, Activation activation, float* out, const RowOps& ops,
                   const ThreadTeam& team) const;
  [[nodiscard]] bool can_gate() const;

  void read_row(Index row, float* out) const;

 private:
  struct Part {
    std::shared_ptr<const PackedMatrix> packed;
    const GemmKernel* kernel;
    std::shared_ptr<const DenseMatrix> dense;
    std::vector<float> bias;
    bool two_terms = false;
    Index first_output = 0;
  };

  void append(Part part, Index n, Index k);
  void multiply(const float* x, Index rows, bool in_halves, const RowOps& ops, const ThreadTeam& team,
                Epilogue epilogue) const;

  std::vector<Part> parts_;
  Index inputs_ = 0, outputs_ = 0;
};

}  // namespace woq
