// The search for codes on woq's own grids, for 16 rows at once. Codes are held as code - zero.
#pragma once

#include "solve/lanes.h"

namespace woq {
namespace {

class PanelSearch {
 public:
  PanelSearch(const SearchJob& job, const RowOps& ops, float* scratch)
      : job_(job),
        ops_(ops),
        k_(job.k),
        groups_(ceil_div(job.k, job.group_size)),
        top_(static_cast<float>((1 << job.bits) - 1)),
        bottom_(job.grid == Grid::kSymRestricted ? 1 : 0) {
    auto* next = reinterpret_cast<Lanes*>(scratch);
    const auto take = [&](Index count) { return (next += count) - count; };
    weights_ = take(k_), errors_ = take(k_), slopes_ = take(k_), spare_ = take(k_);
    trial_ = {take(k_), take(groups_), take(groups_)};
    best_ = {take(k_), take(groups_), take(groups_)};
    importance_ = *take(k_);
  }

  void solve(Index first_row) {
    const Index rows = smaller(kPanel, job_.n - first_row);
    for (Index i = 0; i < k_; ++i) {
      each_lane([&](Index lane) { weights_[i][lane] = job_.weights[(first_row + smaller(lane, rows - 1)) * k_ + i]; });
      importance_[job_.order[i]] = job_.pivots[i];
    }
    // Where a row ends up is partly luck. So each is rounded on several grids, and keeps its best.
    Lanes least = {};
    for (int trial = 0; trial < job_.trials; ++trial) {
      const float phase = static_cast<float>(trial) / static_cast<float>(job_.trials);
      for (Index group = 0; group < groups_; ++group) choose_grid(group, phase);
      Lanes loss = {};
      round_in_order(loss);
      for (Index lane = 0; lane < kPanel; ++lane) {
        if (trial == 0 || loss[lane] < least[lane]) least[lane] = loss[lane], keep_trial(lane);
      }
    }
    if (job_.sweeps > 0) find_slopes();
    for (int sweep = 0; sweep < job_.sweeps; ++sweep) {
      for (Index group = 0; group < groups_; ++group) refit_scale(group);
      for (Index i = 0; i < k_; ++i) move_code(i);
    }
    for (Index lane = 0; lane < rows; ++lane) write_row(first_row + lane, lane);
  }

 private:
  struct State {
    Lanes *codes, *scales, *zeros;
  };

  static constexpr int kShrinks = 10;
  static constexpr Index kBlock = 24;  // columns whose feedback from all earlier blocks is one product

  [[nodiscard]] WOQ_INLINE float nearest(float steps, float zero) const {
    return round_even(smaller(larger(steps, bottom_ - zero), top_ - zero));
  }

  [[nodiscard]] float storable(float scale) const { return storable_scale(scale, job_.scale_type); }

  void product(const float* matrix, Index rows, Index depth, const Lanes* columns, Lanes* out) const {
    multiply_lanes(ops_, {matrix, rows, depth, k_, 1}, columns, out);
  }

  // Tries shrunken copies of plain rounding's grid, each with its two nearest zero points, or with both signs.
  // A column's error counts by its pivot: what is left of it once later columns have made up for it.
  void choose_grid(Index group, float phase) {
    const Index first = group * job_.group_size;
    const Index last = smaller(first + job_.group_size, k_);
    Lanes above = {}, below = {}, least = {};
    for (Index i = first; i < last; ++i) {
      each_lane([&](Index lane) {
        above[lane] = larger(above[lane], weights_[i][lane]);
        below[lane] = larger(below[lane], -weights_[i][lane]);
      });
    }
    const float reach = smaller(0.6F, 3.0F / (top_ + 1)) * (last - first > 256 ? 1.4F : 1);  // of the shrinking
    const int sides = job_.grid == Grid::kSymRestricted ? 1 : 2;
    for (int candidate = 0; candidate < kShrinks * sides; ++candidate) {
      const int shrink = candidate / sides;
      const auto side = static_cast<float>(candidate % sides);
      const float factor = 1 + reach * (phase - static_cast<float>(shrink)) / kShrinks;
      Lanes scales, inverses, zeros, loss = {};
      for (Index lane = 0; lane < kPanel; ++lane) {
        const float range = above[lane] + below[lane];
        const float ideal = range > 0 ? ideal_scale(job_.grid, job_.bits, above[lane], below[lane]) : 0;
        // The other sign has one code fewer on the side of the largest weight.
        const float flip = job_.grid == Grid::kSymFull && side > 0 ? -(top_ + 1) / (top_ - 1) : 1;
        scales[lane] = storable(ideal * factor * flip);
        inverses[lane] = 1 / scales[lane];
        const float place = range > 0 ? below[lane] / range * top_ : 0;
        zeros[lane] = job_.grid == Grid::kAsym ? smaller(round_even(place - 0.5F) + side, top_) : (top_ + 1) / 2;
      }
      for (Index i = first; i < last; ++i) {
        const float importance = importance_[i];
        const float* weights = weights_[i];
        each_lane([&](Index lane) {
          const float error = weights[lane] - nearest(weights[lane] * inverses[lane], zeros[lane]) * scales[lane];
          loss[lane] += importance * error * error;
        });
      }
      for (Index lane = 0; lane < kPanel; ++lane) {
        if (candidate > 0 && !(loss[lane] < least[lane])) continue;
        least[lane] = loss[lane];
        trial_.scales[group][lane] = scales[lane];
        trial_.zeros[group][lane] = zeros[lane];
      }
    }
  }

  // GPTQ (Frantar et al., 2022), in the form of QuIP's LDLQ: each column aims at its weight plus a linear function
  // of the errors so far.
  void round_in_order(Lanes& loss) {
    for (Index start = 0; start < k_; start += kBlock) {
      const Index count = smaller(kBlock, k_ - start);
      Lanes shifts[kBlock];
      product(job_.feedback + start * k_, count, start, errors_, shifts);
      for (Index step = start; step < start + count; ++step) {
        const Index i = job_.order[step];
        const float* scales = trial_.scales[i / job_.group_size];
        const float* zeros = trial_.zeros[i / job_.group_size];
        Lanes target, codes, error;
        each_lane([&](Index lane) { target[lane] = weights_[i][lane] + shifts[step - start][lane]; });
        for (Index earlier = start; earlier < step; ++earlier) {
          const float share = job_.feedback[step * k_ + earlier];
          each_lane([&](Index lane) { target[lane] += share * errors_[earlier][lane]; });
        }
        each_lane([&](Index lane) {
          codes[lane] = nearest(target[lane] / scales[lane], zeros[lane]);
          error[lane] = weights_[i][lane] - codes[lane] * scales[lane];
          target[lane] -= codes[lane] * scales[lane];
        });
        const float pivot = job_.pivots[step];
        each_lane([&](Index lane) { loss[lane] += pivot * target[lane] * target[lane]; });
        std::memcpy(trial_.codes[i], codes, sizeof codes);
        std::memcpy(errors_[step], error, sizeof error);
      }
    }
  }

  void keep_trial(Index lane) {
    for (Index i = 0; i < k_; ++i) best_.codes[i][lane] = trial_.codes[i][lane];
    for (Index group = 0; group < groups_; ++group) {
      best_.scales[group][lane] = trial_.scales[group][lane];
      best_.zeros[group][lane] = trial_.zeros[group][lane];
    }
  }

  // slopes = H (w - q). The two kinds of move below keep that true, and never raise the loss.
  void find_slopes() {
    for (Index i = 0; i < k_; ++i) {
      const float* scales = best_.scales[i / job_.group_size];
      each_lane([&](Index lane) { errors_[i][lane] = weights_[i][lane] - best_.codes[i][lane] * scales[lane]; });
    }
    product(job_.hessian, k_, k_, errors_, slopes_);
  }

  void refit_scale(Index group) {
    const Index first = group * job_.group_size;
    const Index count = smaller(job_.group_size, k_ - first);
    product(job_.hessian + first, k_, count, best_.codes + first, spare_);
    Lanes slope = {}, curvature = {}, change;
    for (Index i = first; i < first + count; ++i) {
      each_lane([&](Index lane) {
        slope[lane] += best_.codes[i][lane] * slopes_[i][lane];
        curvature[lane] += best_.codes[i][lane] * spare_[i][lane];
      });
    }
    for (Index lane = 0; lane < kPanel; ++lane) {
      const float scale = best_.scales[group][lane];
      const float ratio = curvature[lane] > 0 ? 1 + slope[lane] / curvature[lane] / scale : 1;
      best_.scales[group][lane] = storable(scale * smaller(larger(ratio, 0.5F), 2.0F));
      change[lane] = best_.scales[group][lane] - scale;
    }
    for (Index i = 0; i < k_; ++i) each_lane([&](Index lane) { slopes_[i][lane] -= change[lane] * spare_[i][lane]; });
  }

  void move_code(Index i) {
    const float* column = job_.hessian + i * k_;
    const float* scales = best_.scales[i / job_.group_size];
    const float* zeros = best_.zeros[i / job_.group_size];
    const float curvature = column[i];
    Lanes codes, change;
    each_lane([&](Index lane) {
      codes[lane] = nearest(best_.codes[i][lane] + slopes_[i][lane] / curvature / scales[lane], zeros[lane]);
      change[lane] = (codes[lane] - best_.codes[i][lane]) * scales[lane];
    });
    int moved = 0;
    each_lane([&](Index lane) { moved += change[lane] != 0; });
    if (moved == 0) return;
    std::memcpy(best_.codes[i], codes, sizeof codes);
    for (Index j = 0; j < k_; ++j) {
      const float share = column[j];
      each_lane([&](Index lane) { slopes_[j][lane] -= share * change[lane]; });
    }
  }

  void write_row(Index row, Index lane) const {
    for (Index group = 0; group < groups_; ++group) {
      const float zero = best_.zeros[group][lane];
      job_.scales[row * groups_ + group] = best_.scales[group][lane];
      job_.zeros[row * groups_ + group] = low_byte(zero);
      for (Index i = group * job_.group_size; i < smaller((group + 1) * job_.group_size, k_); ++i) {
        job_.codes[row * k_ + i] = low_byte(best_.codes[i][lane] + zero);
      }
    }
  }

  const SearchJob job_;
  const RowOps& ops_;
  const Index k_, groups_;
  const float top_, bottom_;  // the codes that may be used
  Lanes *weights_, *errors_, *slopes_, *spare_;
  State trial_{}, best_{};
  float* importance_;  // [k]
};

inline void search_panel(const SearchJob& job, Index first_row, const RowOps& ops, float* scratch) {
  PanelSearch(job, ops, scratch).solve(first_row);
}

}  // namespace
}  // namespace woq
