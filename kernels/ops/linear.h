#pragma once

#include <memory>
#include <vector>

#include "cpu/kernel.h"
#include "pack/dense_matrix.h"
#include "pack/packed_matrix.h"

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

  std::vector<Part> parts_;
  Index inputs_ = 0, outputs_ = 0;
};

}  // namespace woq
