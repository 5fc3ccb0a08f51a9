// A mixture of experts. Rows are grouped by expert, so a weight is read once, and only if a row chose it. Each row
// then adds up its own experts in its own order, whatever the batch.
#include <algorithm>
#include <utility>

#include "ops/cpu_ops.h"

namespace woq {

void CpuOps::choose_experts(const Model<CpuOps>::Experts& experts, const float* x, Index rows) {
  const Index count = std::ssize(experts.mlps);
  auto* scores = scratch_.reserve<float>(rows * count);
  linear(*experts.router, x, rows, scores);
  choices_.resize(rows * experts.chosen);
  shares_.resize(rows * experts.chosen);
  for_each_row(rows, [&](Index row) {
    float* own = scores + row * count;
    const float all = ops_->exponentiate(own, count).total;
    const Index first = row * experts.chosen;
    float total = 0;
    for (Index place = first; place < first + experts.chosen; ++place) {
      float* best = std::max_element(own, own + count);
      choices_[place] = {static_cast<int32_t>(best - own), static_cast<int32_t>(place)};
      total += shares_[place] = std::exchange(*best, -1);
    }
    for (Index place = first; place < first + experts.chosen; ++place) {
      shares_[place] /= experts.renormalized ? total : all;
      if (!experts.gains.empty()) shares_[place] *= experts.gains[choices_[place].first];
    }
  });
  std::ranges::sort(choices_);
  groups_.clear();
  for (auto first = choices_.begin(); first != choices_.end();) {
    const auto end = std::ranges::upper_bound(first, choices_.end(), first->first, {}, &Choice::first);
    groups_.emplace_back(std::exchange(first, end), end);
  }
}

// Runs one expert on the rows that chose it, and writes each output to `scratch_` at the index of that choice.
void CpuOps::run_expert(const Model<CpuOps>::Mlp& mlp, Activation activation, std::span<const Choice> choices,
                        Index chosen, const float* x, const ThreadTeam& team) const {
  thread_local Buffer buffer;
  const Index rows = std::ssize(choices);
  const Index width = mlp.up->inputs();
  const Index inner = mlp.down->inputs();
  auto* ends = buffer.reserve<float>(rows * (width + mlp.up->outputs() + inner));  // the inputs, and then the outputs
  float* wide = ends + rows * width;
  float* activated = wide + rows * mlp.up->outputs();
  for (Index row = 0; row < rows; ++row)
    std::copy_n(x + choices[row].second / chosen * width, width, ends + row * width);
  mlp.up->apply(ends, rows, wide, false, *ops_, team);
  team.for_each(rows, [&](Index row) {
    const float* gate = wide + row * mlp.up->outputs();
    ops_->activate(activation, gate, mlp.gated() ? gate + inner : nullptr, inner, activated + row * inner);
  });
  mlp.down->apply(activated, rows, ends, false, *ops_, team);
  for (Index row = 0; row < rows; ++row) {
    std::copy_n(ends + row * width, width, scratch_.data<float>() + choices[row].second * width);
  }
}

void CpuOps::run_experts(const Model<CpuOps>::Experts& experts, Activation activation, const float* x, Index rows,
                         float* out) {
  const Index width = experts.router->inputs();
  auto* outputs = scratch_.reserve<float>(rows * (experts.chosen * width + 1));
  float* shared_gates = outputs + rows * experts.chosen * width;
  const auto run_group = [&](Index group, const ThreadTeam& team) {
    run_expert(experts.mlps[groups_[group].front().first], activation, groups_[group], experts.chosen, x, team);
  };
  // One expert per thread needs no barriers, but balances the load only with a few experts for each thread.
  if (std::ssize(groups_) >= Index{4} * team_.threads()) {
    team_.for_each(std::ssize(groups_), [&](Index group) { run_group(group, ThreadTeam(1)); });
  } else {
    for (Index group = 0; group < std::ssize(groups_); ++group) run_group(group, team_);
  }
  if (experts.shared_gate) linear(*experts.shared_gate, x, rows, shared_gates);
  for_each_row(rows, [&](Index row) {
    const std::span sums(out + row * width, width);
    if (experts.shared_gate) {
      float share = 0;
      ops_->activate(Activation::kSigmoid, shared_gates + row, nullptr, 1, &share);
      for (float& sum : sums) sum *= share;
    } else {
      std::ranges::fill(sums, 0.0F);
    }
    for (Index place = row * experts.chosen; place < (row + 1) * experts.chosen; ++place) {
      ops_->add_scaled(outputs + place * width, shares_[place], width, sums.data());
    }
  });
}

}  // namespace woq
