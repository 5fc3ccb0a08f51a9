#include "ops/matmul.h"

#include <algorithm>
#include <numeric>

namespace woq {
namespace {

constexpr Index kItemPanels = 6;  // a multiple of the number of panels that any kernel takes at once
// This many items let work stealing even out threads of unequal speed.
constexpr Index kItemsPerThread = 8;
// A pass takes at most this many rows, which bounds the memory for prepared activations, whatever M is.
constexpr Index kPassRows = 1024;

const GemmKernel& kernel_for(const Matmul& matmul, const Layout& layout, Index m) {
  const GemmKernel& kernel = matmul.kernel;
  if (layout.format != nullptr && kernel.for_blocks != nullptr) return *kernel.for_blocks;
  if (kernel.faster_tiles != nullptr && m > kernel.direct_limit && kernel.faster_tiles->suits(layout)) {
    return *kernel.faster_tiles;
  }
  return m < kernel.least_rows ? *kernel.for_fewer_rows : kernel;
}

// Brings a slab into the L2 cache in `shares` equal parts. All at once, the prefetches would wait for each other.
class SlabPrefetch {
 public:
  SlabPrefetch(const Slab& slab, Index shares)
      : first_(slab.first_panel),
        panels_(slab.panels),
        panel_bytes_(slab.layout->panel_bytes),
        at_(slab.first_step / slab.layout->span_steps * slab.layout->span_bytes),
        end_(std::min(panel_bytes_,
                      at_ + ceil_div(slab.steps, slab.layout->span_steps) * slab.layout->span_bytes + kLine)),
        share_(ceil_div(end_ - at_, shares * kLine) * kLine) {}

  void next_share() {
    for (const Index end = std::min(end_, at_ + share_); at_ < end; at_ += kLine) {
      for (Index panel = 0; panel < panels_; ++panel) WOQ_PREFETCH_L2(first_ + panel * panel_bytes_ + at_);
    }
  }

 private:
  const std::byte* first_;
  Index panels_, panel_bytes_, at_, end_, share_;
};

// One pass of a product, cut into items of block_rows x item_panels.
class Pass {
 public:
  Pass(const Matmul& matmul, const PackedMatrix& weight, Index m)
      : kernel_(kernel_for(matmul, weight.layout(), m)),
        weight_(weight),
        layout_(weight.layout()),
        m_(m),
        columns_(matmul.in_halves ? layout_.n / 2 : layout_.n),
        direct_(m <= kernel_.direct_limit),
        tile_rows_(direct_ ? kernel_.direct_rows : kernel_.tile_rows),
        block_rows_(
            round_up(ceil_div(m, ceil_div(m, kernel_.block_rows)), std::lcm(tile_rows_, matmul.two_terms ? 2 : 1))),
        row_bytes_(layout_.steps * kernel_.block_bytes) {
    const Index panels = ceil_div(columns_, kPanel);
    const bool wide = panels >= 2 * kItemPanels * matmul.team.threads();
    const Index unit = direct_ ? (wide ? kItemPanels : 2) : std::lcm(Index{2}, kernel_.tile_panels);
    const Index wanted = panels * ceil_div(m, block_rows_) / (kItemsPerThread * matmul.team.threads());
    item_panels_ = std::max(unit, std::min(wanted, kItemPanels) / unit * unit);
    column_items_ = ceil_div(panels, item_panels_);
    thread_local Buffer activations;
    blocks_ = activations.reserve(round_up(m, tile_rows_) * row_bytes_);
  }

  [[nodiscard]] Index tiles() const { return ceil_div(m_, tile_rows_); }
  [[nodiscard]] Index items() const { return ceil_div(m_, block_rows_) * column_items_; }

  void prepare(Index tile, const float* x, Index stride) const {
    const Index row = tile * tile_rows_;
    kernel_.prepare(layout_, x + row * stride, stride, std::min(tile_rows_, m_ - row), blocks_ + row * row_bytes_);
  }

  OutputBlock compute(Index item, const float* bias) const {
    thread_local Buffer sums;
    const Index first_row = item / column_items_ * block_rows_;
    const Index first_column = item % column_items_ * item_panels_ * kPanel;
    const Index stride = item_panels_ * kPanel;
    const Index halves = layout_.n / columns_;
    OutputBlock block = {.first_row = first_row,
                         .rows = std::min(block_rows_, m_ - first_row),
                         .first_column = first_column,
                         .columns = std::min(stride, columns_ - first_column),
                         .data = sums.reserve<float>(halves * block_rows_ * stride),
                         .stride = stride};
    // This thread most likely takes the next item.
    const Index next_item = ceil_div(first_column + block.columns, kPanel);
    if (halves == 1) {
      fill(block, bias, next_item);
      return block;
    }
    OutputBlock twin = block;
    twin.first_column += columns_;
    twin.data += block_rows_ * stride;
    fill(block, bias, twin.first_column / kPanel);
    fill(twin, bias, next_item);
    block.second_half = twin.data;
    return block;
  }

 private:
  // Computes a block, and at its end prefetches the weights from `next_panel` on.
  void fill(const OutputBlock& block, const float* bias, Index next_panel) const {
    std::fill_n(block.data, block_rows_ * block.stride, 0.0F);
    for (Index row = 0; bias != nullptr && row < block.rows; ++row) {
      std::copy_n(bias + block.first_column, block.columns, block.data + row * block.stride);
    }
    direct_ ? stream(block) : expand_and_multiply(block, next_panel);
  }

  [[nodiscard]] Tile tile_at(Index row) const { return {blocks_ + row * row_bytes_, std::min(tile_rows_, m_ - row)}; }

  void stream(const OutputBlock& block) const {
    const Slab slab = {&layout_, weight_.panel(block.first_column / kPanel), ceil_div(block.columns, kPanel), 0,
                       layout_.steps};
    for (Index row = 0; row < block.rows; row += tile_rows_) {
      kernel_.direct(slab, tile_at(block.first_row + row), {block.data + row * block.stride, block.stride});
    }
  }

  void expand_and_multiply(const OutputBlock& block, Index next_panel) const {
    thread_local Buffer expanded;
    std::byte* scratch = expanded.reserve(kernel_.scratch_bytes);
    const Index first = block.first_column / kPanel;
    const Index end = first + ceil_div(block.columns, kPanel);
    const Index slab_steps = layout_.format != nullptr ? round_up(kernel_.slab_steps, layout_.span_steps)
                                                       : kernel_.slab_steps / layout_.span_steps * layout_.span_steps;
    const auto slab_at = [&](Index panel, Index step, Index end_panel) {
      return Slab{&layout_, weight_.panel(panel), std::min(kernel_.tile_panels, end_panel - panel), step,
                  std::min(slab_steps, layout_.steps - step)};
    };
    const auto slab_after = [&](Index panel, Index step) {
      if (panel + kernel_.tile_panels < end) return slab_at(panel + kernel_.tile_panels, step, end);
      return step + slab_steps < layout_.steps ? slab_at(first, step + slab_steps, end)
                                               : slab_at(next_panel, 0, layout_.panels);
    };
    if (kernel_.before != nullptr) kernel_.before();
    for (Index step = 0; step < layout_.steps; step += slab_steps) {
      for (Index panel = first; panel < end; panel += kernel_.tile_panels) {
        const Slab slab = slab_at(panel, step, end);
        SlabPrefetch prefetch(slab_after(panel, step), ceil_div(block.rows, tile_rows_));
        kernel_.expand(slab, scratch);
        for (Index row = 0; row < block.rows; row += tile_rows_) {
          prefetch.next_share();
          kernel_.multiply(slab, scratch, tile_at(block.first_row + row),
                           {block.data + row * block.stride + (panel - first) * kPanel, block.stride});
        }
      }
    }
    if (kernel_.after != nullptr) kernel_.after();
  }

  const GemmKernel& kernel_;
  const PackedMatrix& weight_;
  const Layout& layout_;
  Index m_, columns_;
  bool direct_;
  Index tile_rows_, block_rows_, row_bytes_;
  Index item_panels_ = 0, column_items_ = 0;
  std::byte* blocks_ = nullptr;
};

void run_pass(const Matmul& matmul, const float* x, Index m, Index stride, const PackedMatrix& weight,
              const float* bias, Epilogue epilogue) {
  const Pass pass(matmul, weight, m);
  matmul.team.for_each(pass.tiles(), [&](Index tile) { pass.prepare(tile, x, stride); });
  matmul.team.for_each(pass.items(), [&](Index item) { epilogue(pass.compute(item, bias)); });
}

// Writes the residual of x: the part that prepare_int8 rounds away.
void write_remainder(const Layout& layout, const float* x, float* out) {
  const Index block = layout.shared_steps * kStep;
  const auto limit = static_cast<float>(layout.int8_limit);
  for (Index first = 0; first < layout.k; first += block) {
    const Index end = std::min(first + block, layout.k);
    float largest = kTinyBlock;
    for (Index i = first; i < end; ++i) largest = larger(largest, larger(x[i], -x[i]));
    for (Index i = first; i < end; ++i) out[i] = x[i] - round_even(x[i] * (limit / largest)) * (largest / limit);
  }
}

void run_two_terms(const Matmul& matmul, const float* x, Index m, Index stride, const PackedMatrix& weight,
                   const float* bias, Epilogue epilogue) {
  thread_local Buffer buffer;
  const Index k = weight.layout().k;
  auto* terms = buffer.reserve<float>(2 * m * k);
  matmul.team.for_each(m, [&](Index row) {
    write_remainder(weight.layout(), x + row * stride, std::copy_n(x + row * stride, k, terms + 2 * row * k));
  });
  run_pass(matmul, terms, 2 * m, k, weight, nullptr, [&](const OutputBlock& block) {
    for (float* row = block.data; row < block.data + block.rows * block.stride; row += 2 * block.stride) {
      for (Index i = 0; i < block.columns; ++i) row[i] += row[block.stride + i];
      for (Index i = 0; bias != nullptr && i < block.columns; ++i) row[i] += bias[block.first_column + i];
    }
    epilogue({block.first_row / 2, block.rows / 2, block.first_column, block.columns, block.data, 2 * block.stride});
  });
}

}  // namespace

void Matmul::operator()(const float* x, Index m, Index stride, const PackedMatrix& weight, const float* bias,
                        Epilogue epilogue) const {
  const auto run = two_terms ? run_two_terms : run_pass;
  for (Index first = 0; first < m; first += kPassRows) {
    run(*this, x + first * stride, std::min(kPassRows, m - first), stride, weight, bias, [&](OutputBlock block) {
      block.first_row += first;
      epilogue(block);
    });
  }
}

void Matmul::operator()(const float* x, Index m, const PackedMatrix& weight, const float* bias, float* out) const {
  const Layout& layout = weight.layout();
  (*this)(x, m, layout.k, weight, bias, [&](const OutputBlock& block) {
    for (Index row = 0; row < block.rows; ++row) {
      std::copy_n(block.data + row * block.stride, block.columns,
                  out + (block.first_row + row) * layout.n + block.first_column);
    }
  });
}

}  // namespace woq
