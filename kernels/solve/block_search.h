// The search for levels on GGUF's grids, for 16 rows at once.
//
// Groups are solved one after another. Each is rounded with error feedback on many grids that its block can store, and
// the best grid is kept. How near 32 weights fall to a grid's levels is largely luck, so the best of many grids is far
// better than the one that the weights' range suggests.
#pragma once

#include <span>

#include "solve/codebook_search.h"

namespace woq {
namespace {

class BlockSearch {
 public:
  BlockSearch(const BlockSearchJob& job, Index first_row, const RowOps& ops, float* scratch)
      : job_(job),
        grid_(job.grid),
        ops_(ops),
        first_row_(first_row),
        rows_(smaller(kPanel, job.n - first_row)),
        size_(grid_.group_size),
        blocks_(job.k / grid_.block_size),
        nested_(grid_.block_size > size_),
        weights_(reinterpret_cast<Lanes*>(scratch)),
        errors_(weights_ + job.k),
        steps_(errors_ + job.k),
        floor_steps_(steps_ + blocks_) {
    for (Index i = 0; grid_.table != nullptr && i < kTableSize; ++i) {
      table_[i] = grid_.table[i];
      midpoints_[i] = (table_[larger(i - 1, Index{0})] + table_[i]) / 2;
    }
  }

  void solve() {
    for (Index place = 0; place < job_.k; ++place) {
      const float* column = job_.weights + first_row_ * job_.k + column_at(place);
      each_lane([&](Index lane) { weights_[place][lane] = column[smaller(lane, rows_ - 1) * job_.k]; });
    }
    if (nested_) choose_steps();
    for (Index start = 0; start < job_.k; start += size_) {
      const bool feedback = job_.order != nullptr;
      aim(start, feedback);
      keep(start, search(job_.breadth, nested_ ? column_at(start) / grid_.block_size : kFree, feedback));
    }
  }

 private:
  // A value is scale * level - floor.
  struct Choice {
    Lanes scale, floor;
  };

  // A group as it is rounded on one candidate grid.
  struct alignas(64) Trial {
    Choice choice;
    Lanes inverse, loss;
    Lanes aims[kLargestGroup], levels[kLargestGroup];
    Lanes errors[kSignedRun];  // those of the current run of columns
  };

  // Each column waits for the one before it, so several candidates are rounded together to keep the processor busy.
  static constexpr int kTrials = 4;
  static constexpr Index kFree = -1;  // as a block's index: the scale need not be a multiple of any block's step
  static constexpr int kStepBreadth = 4;
  // The span of a codebook's candidates, as a share of the typical scale.
  static constexpr float kCodebookReach = 0.45F;

  [[nodiscard]] Index column_at(Index place) const { return job_.order == nullptr ? place : job_.order[place]; }

  // Sets each block's steps so that its largest multiple gives the largest scale and floor that any group wants.
  void choose_steps() {
    std::memset(steps_, 0, 2 * blocks_ * sizeof(Lanes));
    for (Index start = 0; start < job_.k; start += size_) {
      aim(start, false);
      const Choice free = search(kStepBreadth, kFree, false);
      const Index block = column_at(start) / grid_.block_size;
      each_lane([&](Index lane) {
        steps_[block][lane] = larger(steps_[block][lane], larger(free.scale[lane], -free.scale[lane]));
        floor_steps_[block][lane] = larger(floor_steps_[block][lane], free.floor[lane]);
      });
    }
    const auto most = static_cast<float>(grid_.most_multiple);
    for (Index i = 0; i < 2 * blocks_; ++i) {
      each_lane([&](Index lane) { steps_[i][lane] = storable_scale(steps_[i][lane] / most, FloatType::kFp16); });
    }
  }

  // Sets a group's targets: its weights, or with feedback the values that compensate for all earlier groups' errors.
  void aim(Index start, bool feedback) {
    for (Index i = 0; i < size_; ++i) pivots_[i] = job_.order == nullptr ? 1 : job_.pivots[start + i];
    std::memcpy(targets_, weights_ + start, size_ * sizeof(Lanes));
    if (!feedback) return;
    const float* rows = job_.feedback + start * job_.k;
    Lanes shifts[kLargestGroup];
    multiply_lanes(ops_, {rows, size_, start, job_.k, 1}, errors_, shifts);
    for (Index i = 0; i < size_; ++i) {
      for (Index later = i + 1; later < size_; ++later) {
        const float share = shares_[i][later] = rows[later * job_.k + start + i];
        each_lane([&](Index lane) { shifts[later][lane] -= share * shifts[i][lane]; });
      }
      each_lane([&](Index lane) { targets_[i][lane] += shifts[i][lane]; });
    }
  }

  // Returns the best candidate grid for the current group, and leaves its levels in `levels_`.
  Choice search(int breadth, Index block, bool feedback) {
    Lanes low, high, least = {};
    each_lane([&](Index lane) { low[lane] = high[lane] = targets_[0][lane]; });
    for (Index i = 1; i < size_; ++i) {
      each_lane([&](Index lane) {
        low[lane] = smaller(low[lane], targets_[i][lane]);
        high[lane] = larger(high[lane], targets_[i][lane]);
      });
    }
    // In a block of several groups, a floor can't be negative.
    if (nested_) each_lane([&](Index lane) { low[lane] = smaller(low[lane], 0.0F); });
    Choice best = {};
    const int candidates = grid_.codebook == nullptr ? breadth * breadth : breadth;
    for (int first = 0; first < candidates; first += kTrials) {
      Trial trials[kTrials];
      const int count = smaller(kTrials, candidates - first);
      for (int i = 0; i < count; ++i) {
        trials[i].choice = grid_.codebook != nullptr ? near_typical(low, high, first + i, breadth, block)
                           : grid_.has_floor         ? between(low, high, first + i, breadth)
                                                     : centred(low, high, first + i, breadth);
        make_storable(trials[i].choice, block);
      }
      round_group({trials, trials + count}, feedback);
      for (int i = 0; i < count; ++i) keep_if_better(trials[i], first + i == 0, least, best);
    }
    return best;
  }

  WOQ_INLINE void keep_if_better(const Trial& trial, bool is_first, Lanes& least, Choice& best) {
    int32_t better[kPanel];
    each_lane([&](Index lane) { better[lane] = static_cast<int32_t>(is_first || trial.loss[lane] < least[lane]); });
    const auto take = [&](const Lanes& from, Lanes& to) WOQ_LAMBDA_INLINE {
      Lanes taken;
      each_lane([&](Index lane) {
        const float theirs = from[lane];
        const float own = to[lane];
        taken[lane] = better[lane] != 0 ? theirs : own;
      });
      std::memcpy(to, taken, sizeof taken);
    };
    take(trial.loss, least);
    take(trial.choice.scale, best.scale);
    take(trial.choice.floor, best.floor);
    for (Index i = 0; i < size_; ++i) take(trial.levels[i], levels_[i]);
  }

  // Returns a candidate grid with a floor. Each end of the range moves a little outwards, or about a level inwards.
  [[nodiscard]] Choice between(const Lanes& low, const Lanes& high, int candidate, int breadth) const {
    const auto top = static_cast<float>(grid_.highest);
    const float reach = smaller(0.28F, 1.6F / top);
    const auto inset = [&](int which) {
      return reach * ((static_cast<float>(which) + 0.5F) / static_cast<float>(breadth) - 0.3F);
    };
    const float below = inset(candidate / breadth);
    const float above = inset(candidate % breadth);
    Choice choice;
    each_lane([&](Index lane) {
      const float range = high[lane] - low[lane];
      choice.floor[lane] = -(low[lane] + below * range);
      choice.scale[lane] = range * (1 - below - above) / top;
    });
    return choice;
  }

  // Returns a candidate grid without a floor. The levels are not symmetric, so both signs of the scale are tried.
  [[nodiscard]] Choice centred(const Lanes& low, const Lanes& high, int candidate, int breadth) const {
    const float count = grid_.table == nullptr ? static_cast<float>(grid_.highest - grid_.lowest + 1) : kTableSize;
    const float smallest = 1 - smaller(0.35F, 3.5F / count);
    const float share = (static_cast<float>(candidate) + 0.5F) / static_cast<float>(breadth * breadth);
    const float factor = smallest + share * (1.12F - smallest);
    const float sign = candidate % 2 == 0 ? 1 : -1;
    const auto at_low = static_cast<float>(sign > 0 ? grid_.lowest : -grid_.highest);
    const auto at_high = static_cast<float>(sign > 0 ? grid_.highest : -grid_.lowest);
    Choice choice = {};
    each_lane(
        [&](Index lane) { choice.scale[lane] = sign * factor * larger(low[lane] / at_low, high[lane] / at_high); });
    return choice;
  }

  // Returns a candidate scale for a codebook. They lie around the mean of the scale that fits the group's energy and
  // the one that fits its largest weight, at least a multiple apart.
  [[nodiscard]] Choice near_typical(const Lanes& low, const Lanes& high, int candidate, int breadth,
                                    Index block) const {
    const Codebook& codebook = *grid_.codebook;
    Lanes squares = {};
    float total = 0;
    for (Index i = 0; i < size_; ++i) {
      each_lane([&](Index lane) { squares[lane] += pivots_[i] * targets_[i][lane] * targets_[i][lane]; });
      total += pivots_[i];
    }
    const float place = static_cast<float>(candidate) - static_cast<float>(breadth - 1) / 2;
    const float largest = codebook.magnitudes[codebook.magnitude_count - 1];
    Choice choice = {};
    each_lane([&](Index lane) {
      const float typical =
          (sqrtf(squares[lane] / total) / codebook.typical + larger(-low[lane], high[lane]) / largest) / 2;
      const float spacing =
          larger(kCodebookReach * typical / static_cast<float>(breadth), block == kFree ? 0 : 2 * steps_[block][lane]);
      choice.scale[lane] = typical + place * spacing;
    });
    return choice;
  }

  void make_storable(Choice& choice, Index block) const {
    if (block == kFree) {
      each_lane([&](Index lane) { choice.scale[lane] = storable_scale(choice.scale[lane], FloatType::kFp16); });
      if (!grid_.has_floor) return;
      each_lane([&](Index lane) { choice.floor[lane] = storable_scale(choice.floor[lane], FloatType::kFp16); });
      return;
    }
    const auto least = static_cast<float>(grid_.least_multiple);
    const auto most = static_cast<float>(grid_.most_multiple);
    const float* steps = steps_[block];
    if (grid_.codebook != nullptr) {
      return each_lane([&](Index lane) {
        const float multiple = smaller(larger(choice.scale[lane] / steps[lane], least), most);
        choice.scale[lane] = steps[lane] * (2 * round_even((multiple - 1) / 2) + 1);
      });
    }
    const float* floor_steps = floor_steps_[block];
    each_lane([&](Index lane) {
      const float multiple = round_even(smaller(larger(choice.scale[lane] / steps[lane], least), most));
      const float floor = round_even(smaller(larger(choice.floor[lane] / floor_steps[lane], 0.0F), most));
      choice.scale[lane] = steps[lane] * (multiple == 0 ? 1 : multiple);
      choice.floor[lane] = floor_steps[lane] * floor;
    });
  }

  WOQ_INLINE void to_levels(Lanes& places) const {
    const auto lowest = static_cast<float>(grid_.lowest);
    const auto highest = static_cast<float>(grid_.highest);
    if (grid_.table == nullptr) {
      each_lane([&](Index lane) { places[lane] = round_even(smaller(larger(places[lane], lowest), highest)); });
      return;
    }
    each_lane([&](Index lane) {
      float level = lowest;
      WOQ_UNROLL for (Index i = 1; i < kTableSize; ++i) {
        const float entry = table_[i];
        level = places[lane] > midpoints_[i] ? entry : level;
      }
      places[lane] = level;
    });
  }

  // Sets the levels of the kSignedRun columns from `first`. They are chosen together, so none can make up for another:
  // they aim at the values that would leave no loss, and each one's error counts with its effect on the later ones.
  void round_on_codebook(Trial& trial, Index first, bool feedback) const {
    alignas(64) Lanes ideals[kSignedRun];
    std::memcpy(ideals, trial.aims + first, sizeof ideals);
    float costs[kSignedRun];
    for (Index i = 0; i < kSignedRun; ++i) {
      costs[i] = pivots_[first + i];
      Lanes error;
      each_lane([&](Index lane) { error[lane] = targets_[first + i][lane] - ideals[i][lane]; });
      for (Index later = i + 1; feedback && later < kSignedRun; ++later) {
        const float share = shares_[first + i][first + later];
        costs[i] += pivots_[first + later] * share * share;
        each_lane([&](Index lane) { ideals[later][lane] += share * error[lane]; });
      }
      each_lane([&](Index lane) { ideals[i][lane] *= trial.inverse[lane]; });
    }
    CodebookSearch(*grid_.codebook).round(ideals, costs);
    std::memcpy(trial.levels + first, ideals, sizeof ideals);
  }

  // Returns in `aim` what a column aims at, once it makes up for the first `Count` columns of the run from `first`.
  template <int Count>
  WOQ_INLINE void make_up(const Trial& trial, Index first, Index column, Lanes& aim) const {
    each_lane([&](Index lane) {
      float sum = trial.aims[column][lane];
      WOQ_UNROLL for (Index i = 0; i < Count; ++i) sum += shares_[first + i][column] * trial.errors[i][lane];
      aim[lane] = sum;
    });
  }

  // Rounds the column at `Place` in the run from `first`, unless a codebook has, and adds its error to the loss.
  template <int Place>
  WOQ_INLINE void round_column(Trial& trial, Index first, bool feedback) const {
    const Index column = first + Place;
    const Choice& choice = trial.choice;
    Lanes aim, levels, error, loss;
    feedback ? make_up<Place>(trial, first, column, aim) : make_up<0>(trial, first, column, aim);
    if (grid_.codebook == nullptr) {
      each_lane([&](Index lane) { levels[lane] = (aim[lane] + choice.floor[lane]) * trial.inverse[lane]; });
      to_levels(levels);
      std::memcpy(trial.levels[column], levels, sizeof levels);
    }
    const float pivot = pivots_[column];
    each_lane([&](Index lane) {
      const float value = choice.scale[lane] * trial.levels[column][lane] - choice.floor[lane];
      loss[lane] = trial.loss[lane] + pivot * (aim[lane] - value) * (aim[lane] - value);
      error[lane] = targets_[column][lane] - value;
    });
    std::memcpy(trial.loss, loss, sizeof loss);
    std::memcpy(trial.errors[Place], error, sizeof error);
  }

  // Rounds a group on each trial's grid, with error feedback as in PanelSearch::round_on.
  void round_group(std::span<Trial> trials, bool feedback) const {
    for (Trial& trial : trials) {
      std::memcpy(trial.aims, targets_, size_ * sizeof(Lanes));
      each_lane([&](Index lane) { trial.inverse[lane] = 1 / trial.choice.scale[lane], trial.loss[lane] = 0; });
    }
    for (Index first = 0; first < size_; first += kSignedRun) {
      for (Trial& trial : trials) {
        if (grid_.codebook != nullptr) round_on_codebook(trial, first, feedback);
      }
      repeat<kSignedRun>([&](auto place) WOQ_LAMBDA_INLINE {
        for (Trial& trial : trials) round_column<decltype(place)::kValue>(trial, first, feedback);
      });
      for (Index later = first + kSignedRun; feedback && later < size_; ++later) {
        for (Trial& trial : trials) {
          Lanes aim;
          make_up<kSignedRun>(trial, first, later, aim);
          std::memcpy(trial.aims[later], aim, sizeof aim);
        }
      }
    }
  }

  void keep(Index start, const Choice& choice) {
    for (Index i = 0; i < size_; ++i) {
      each_lane([&](Index lane) {
        const float value = choice.scale[lane] * levels_[i][lane] - choice.floor[lane];
        errors_[start + i][lane] = weights_[start + i][lane] - value;
      });
    }
    const auto to_int8 = [](float whole) { return static_cast<int8_t>(low_byte(whole)); };
    const Index block = column_at(start) / grid_.block_size;
    for (Index lane = 0; lane < rows_; ++lane) {
      const Index row = first_row_ + lane;
      const Index group = (row * job_.k + column_at(start)) / size_;
      const float step = nested_ ? steps_[block][lane] : choice.scale[lane];
      const float floor_step = nested_ ? floor_steps_[block][lane] : choice.floor[lane];
      job_.steps[row * blocks_ + block] = step;
      job_.floor_steps[row * blocks_ + block] = grid_.has_floor ? floor_step : 0;
      job_.multiples[group] = to_int8(choice.scale[lane] / step);
      job_.floor_multiples[group] = to_int8(grid_.has_floor ? choice.floor[lane] / floor_step : 0);
      for (Index i = 0; i < size_; ++i)
        job_.levels[row * job_.k + column_at(start + i)] = to_int8(levels_[i][lane] / grid_.unit);
    }
  }

  const BlockSearchJob job_;
  const BlockGrid grid_;
  const RowOps& ops_;
  const Index first_row_, rows_, size_, blocks_;
  const bool nested_;                     // whether a block has several groups
  Lanes *const weights_, *const errors_;  // in the order of rounding
  Lanes *const steps_, *const floor_steps_;
  float table_[kTableSize] = {}, midpoints_[kTableSize] = {};  // Each midpoint is between a level and the one before.
  // These four describe the current group.
  alignas(64) Lanes targets_[kLargestGroup] = {};
  alignas(64) Lanes levels_[kLargestGroup] = {};
  float pivots_[kLargestGroup] = {};
  float shares_[kLargestGroup][kLargestGroup] = {};  // [i][j]: the share of column i's error that column j takes
};

inline void search_blocks(const BlockSearchJob& job, Index first_row, const RowOps& ops, float* scratch) {
  BlockSearch(job, first_row, ops, scratch).solve();
}

}  // namespace
}  // namespace woq
