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
    weights_ = take(k_), errors_ = take(k_), slopes_ = take(k_), spare_ = take(k_), codes_ = take(k_);
    values_ = take(k_), aims_ = take(k_), found_ = take(k_), trial_codes_ = take(k_);
    scales_ = take(groups_), zeros_ = take(groups_);
  }

  void solve(Index first_row) {
    const Index rows = smaller(kPanel, job_.n - first_row);
    for (Index i = 0; i < k_; ++i) {
      each_lane([&](Index lane) { weights_[i][lane] = job_.weights[(first_row + smaller(lane, rows - 1)) * k_ + i]; });
    }
    for (Index start = 0; start < k_;) {
      const Index group = job_.order[start] / job_.group_size;
      const Run run = {start, smaller(job_.group_size, k_ - group * job_.group_size)};
      round_group(group, run);
      start += run.count;
    }
    if (job_.sweeps > 0) find_slopes();
    for (int sweep = 0; sweep < job_.sweeps; ++sweep) {
      for (Index group = 0; group < groups_; ++group) improve_group(group);
    }
    for (Index lane = 0; lane < rows; ++lane) write_row(first_row + lane, lane);
  }

 private:
  struct Run {  // a group's range of columns, in the order of rounding
    Index start, count;
  };
  struct Trial {
    Lanes scales, zeros;
  };

  static constexpr int kShrinks = 10;
  static constexpr Index kBlock = 12;  // columns whose feedback from all earlier blocks is one product

  [[nodiscard]] WOQ_INLINE float nearest(float steps, float zero) const {
    return round_even(smaller(larger(steps, bottom_ - zero), top_ - zero));
  }

  [[nodiscard]] float storable(float scale) const { return storable_scale(scale, job_.scale_type); }

  void product(const float* matrix, Index rows, Index depth, const Lanes* columns, Lanes* out) const {
    multiply_lanes(ops_, {matrix, rows, depth, k_, 1}, columns, out);
  }

  // Returns the scale after a Newton step with this slope and curvature of the loss, within a factor of 2.
  [[nodiscard]] float refitted(float scale, float slope, float curvature) const {
    const float ratio = curvature > 0 ? 1 + slope / curvature / scale : 1;
    return storable(scale * smaller(larger(ratio, 0.5F), 2.0F));
  }

  // Calls `visit(i, sums)` for each column i of the run in turn, where `sums` is the feedback matrix's row i times
  // earlier[0..i). `visit` must set earlier[i].
  template <class Visit>
  void feed_back(const Run& run, const Lanes* earlier, const Visit& visit) const {
    const float* shares = job_.feedback + run.start * k_ + run.start;
    for (Index block = 0; block < run.count; block += kBlock) {
      const Index count = smaller(kBlock, run.count - block);
      Lanes shifts[kBlock];
      product(shares + block * k_, count, block, earlier, shifts);
      for (Index i = block; i < block + count; ++i) {
        Lanes sums;
        std::memcpy(sums, shifts[i - block], sizeof sums);
        for (Index j = block; j < i; ++j) {
          const float share = shares[i * k_ + j];
          each_lane([&](Index lane) { sums[lane] += share * earlier[j][lane]; });
        }
        visit(i, sums);
      }
    }
  }

  // GPTQ (Frantar et al., 2022), in the form of QuIP's LDLQ: each column aims at its weight plus a linear function
  // of the errors so far. A group's grid is chosen when its turn comes, so that it fits those compensated targets.
  void round_group(Index group, const Run& run) {
    const int32_t* columns = job_.order + run.start;
    find_values(run);
    Lanes least = {};
    for (int number = 0; number < job_.trials; ++number) {
      Trial trial = choose_grid(run, static_cast<float>(number) / static_cast<float>(job_.trials));
      Lanes loss = {};
      round_on(run, trial, loss);
      for (Index lane = 0; lane < kPanel; ++lane) {
        if (number > 0 && !(loss[lane] < least[lane])) continue;
        least[lane] = loss[lane];
        scales_[group][lane] = trial.scales[lane];
        zeros_[group][lane] = trial.zeros[lane];
        for (Index i = 0; i < run.count; ++i) codes_[columns[i]][lane] = trial_codes_[i][lane];
      }
    }
    for (Index i = 0; i < run.count; ++i) {
      const float *weights = weights_[columns[i]], *codes = codes_[columns[i]];
      each_lane([&](Index lane) { errors_[run.start + i][lane] = weights[lane] - codes[lane] * scales_[group][lane]; });
    }
  }

  // Finds the values that compensate for all earlier groups' errors. With L the run's own feedback, aims = L values.
  void find_values(const Run& run) {
    product(job_.feedback + run.start * k_, run.count, run.start, errors_, spare_);
    feed_back(run, values_, [&](Index i, const Lanes& sums) {
      std::memcpy(values_[i], weights_[job_.order[run.start + i]], sizeof(Lanes));
      each_lane([&](Index lane) { aims_[i][lane] = values_[i][lane] + sums[lane] + spare_[i][lane]; });
    });
    feed_back(run, values_, [&](Index i, const Lanes& sums) {
      each_lane([&](Index lane) { values_[i][lane] = aims_[i][lane] - sums[lane]; });
    });
  }

  // Tries shrunken copies of round-to-nearest's grid, each with its two nearest zero points, or with both signs. A
  // column's error is weighted by its pivot: the part of that error that later columns can't compensate for.
  [[nodiscard]] Trial choose_grid(const Run& run, float phase) const {
    Trial best = {};
    Lanes above = {}, below = {}, least = {};
    for (Index i = 0; i < run.count; ++i) {
      each_lane([&](Index lane) {
        above[lane] = larger(above[lane], values_[i][lane]);
        below[lane] = larger(below[lane], -values_[i][lane]);
      });
    }
    const float reach = smaller(0.6F, 3.0F / (top_ + 1)) * (run.count > 256 ? 1.4F : 1);  // how far a grid may shrink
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
      for (Index i = 0; i < run.count; ++i) {
        const float pivot = job_.pivots[run.start + i];
        const float* values = values_[i];
        each_lane([&](Index lane) {
          const float error = values[lane] - nearest(values[lane] * inverses[lane], zeros[lane]) * scales[lane];
          loss[lane] += pivot * error * error;
        });
      }
      for (Index lane = 0; lane < kPanel; ++lane) {
        if (candidate > 0 && !(loss[lane] < least[lane])) continue;
        least[lane] = loss[lane];
        best.scales[lane] = scales[lane];
        best.zeros[lane] = zeros[lane];
      }
    }
    return best;
  }

  // Rounds the group on the trial's grid, refits its scale, and adds the error to `loss`. found = L codes.
  void round_on(const Run& run, Trial& trial, Lanes& loss) {
    const float* pivots = job_.pivots + run.start;
    Lanes slope = {}, curvature = {};
    feed_back(run, trial_codes_, [&](Index i, const Lanes& sums) {
      Lanes codes, found;
      each_lane([&](Index lane) {
        codes[lane] = nearest(aims_[i][lane] / trial.scales[lane] - sums[lane], trial.zeros[lane]);
        found[lane] = codes[lane] + sums[lane];
        slope[lane] += pivots[i] * found[lane] * (aims_[i][lane] - found[lane] * trial.scales[lane]);
        curvature[lane] += pivots[i] * found[lane] * found[lane];
      });
      std::memcpy(trial_codes_[i], codes, sizeof codes);
      std::memcpy(found_[i], found, sizeof found);
    });
    each_lane([&](Index lane) { trial.scales[lane] = refitted(trial.scales[lane], slope[lane], curvature[lane]); });
    for (Index i = 0; i < run.count; ++i) {
      each_lane([&](Index lane) {
        const float left = aims_[i][lane] - found_[i][lane] * trial.scales[lane];
        loss[lane] += pivots[i] * left * left;
      });
    }
  }

  // Sets slopes = H (w - q). refit_scale and move_code keep that true, and never raise the loss.
  void find_slopes() {
    for (Index i = 0; i < k_; ++i) {
      const float* scales = scales_[i / job_.group_size];
      each_lane([&](Index lane) { errors_[i][lane] = weights_[i][lane] - codes_[i][lane] * scales[lane]; });
    }
    product(job_.hessian, k_, k_, errors_, slopes_);
  }

  // Runs coordinate descent on a group. Its own slopes are updated after each move, and the others in one product.
  void improve_group(Index group) {
    const Index first = group * job_.group_size;
    const Run run = {first, smaller(job_.group_size, k_ - first)};
    Lanes *slopes = aims_, *changes = values_;  // rounding is over, so its scratch is free
    std::memcpy(slopes, slopes_ + first, run.count * sizeof(Lanes));
    refit_scale(group, run, slopes, changes);
    for (Index i = 0; i < run.count; ++i) move_code(group, run, i, slopes, changes);
    product(job_.hessian + first, k_, run.count, changes, spare_);
    for (Index i = 0; i < k_; ++i) each_lane([&](Index lane) { slopes_[i][lane] -= spare_[i][lane]; });
  }

  void refit_scale(Index group, const Run& run, Lanes* slopes, Lanes* changes) {
    const Lanes* codes = codes_ + run.start;
    product(job_.hessian + run.start * k_ + run.start, run.count, run.count, codes, spare_);
    Lanes slope = {}, curvature = {}, change;
    for (Index i = 0; i < run.count; ++i) {
      each_lane([&](Index lane) {
        slope[lane] += codes[i][lane] * slopes[i][lane];
        curvature[lane] += codes[i][lane] * spare_[i][lane];
      });
    }
    for (Index lane = 0; lane < kPanel; ++lane) {
      const float scale = scales_[group][lane];
      scales_[group][lane] = refitted(scale, slope[lane], curvature[lane]);
      change[lane] = scales_[group][lane] - scale;
    }
    for (Index i = 0; i < run.count; ++i) {
      each_lane([&](Index lane) { slopes[i][lane] -= change[lane] * spare_[i][lane]; });
      each_lane([&](Index lane) { changes[i][lane] = change[lane] * codes[i][lane]; });
    }
  }

  void move_code(Index group, const Run& run, Index i, Lanes* slopes, Lanes* changes) {
    const float* column = job_.hessian + (run.start + i) * k_ + run.start;
    const float *scales = scales_[group], *zeros = zeros_[group];
    float* before = codes_[run.start + i];
    const float curvature = column[i];
    Lanes codes, change;
    each_lane([&](Index lane) {
      codes[lane] = nearest(before[lane] + slopes[i][lane] / curvature / scales[lane], zeros[lane]);
      change[lane] = (codes[lane] - before[lane]) * scales[lane];
    });
    int moved = 0;
    each_lane([&](Index lane) { moved += change[lane] != 0; });
    if (moved == 0) return;
    std::memcpy(before, codes, sizeof codes);
    each_lane([&](Index lane) { changes[i][lane] += change[lane]; });
    for (Index j = 0; j < run.count; ++j) {
      const float share = column[j];
      each_lane([&](Index lane) { slopes[j][lane] -= share * change[lane]; });
    }
  }

  void write_row(Index row, Index lane) const {
    for (Index group = 0; group < groups_; ++group) {
      const float zero = zeros_[group][lane];
      job_.scales[row * groups_ + group] = scales_[group][lane];
      job_.zeros[row * groups_ + group] = low_byte(zero);
      for (Index i = group * job_.group_size; i < smaller((group + 1) * job_.group_size, k_); ++i) {
        job_.codes[row * k_ + i] = low_byte(codes_[i][lane] + zero);
      }
    }
  }

  const SearchJob job_;
  const RowOps& ops_;
  const Index k_, groups_;
  const float top_, bottom_;                              // the highest and lowest codes that may be used
  Lanes *weights_, *errors_, *slopes_, *spare_, *codes_;  // [k]
  Lanes *values_, *aims_, *found_, *trial_codes_;         // for one group
  Lanes *scales_, *zeros_;                                // [groups]
};

inline void search_panel(const SearchJob& job, Index first_row, const RowOps& ops, float* scratch) {
  PanelSearch(job, ops, scratch).solve(first_row);
}

}  // namespace
}  // namespace woq
