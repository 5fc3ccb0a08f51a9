// Causal attention on the device, for any head size.
#include <algorithm>

#include "sycl/device_ops.h"

namespace woq::device {
namespace {

struct Attention {
  Heads heads;
  Index stride;  // floats between the rows of qkv
  KvLayer cache;
  const int32_t *positions, *first_slots;  // for each row
  const float* rotations;
  int half;                            // half the number of dimensions that RoPE rotates
  Normalization query_norm, key_norm;  // with a null weight if there is none
  float score_scale, temperature;
  int temperature_period;
  int window;
  float *qkv, *out;
};

// Launches a sub-group for each head of Q, K and V. Queries are normalized, rotated and scaled in place. Keys and
// values go to the cache.
template <int SubGroup>
void prepare_heads(sycl::queue& queue, const Attention& job, Index rows) {
  const sycl::range<3> global(rows, job.heads.queries + 2 * job.heads.keys, SubGroup);
  queue.parallel_for(
      sycl::nd_range(global, {1, 1, SubGroup}), [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
        const Heads& heads = job.heads;
        const auto row = static_cast<Index>(item.get_group(0));
        const auto head = static_cast<Index>(item.get_group(1));
        const int lane = static_cast<int>(item.get_local_id(2));
        const int size = static_cast<int>(heads.size);
        const Index slot = job.first_slots[row] + job.positions[row];
        float* x = job.qkv + row * job.stride + head * size;
        const bool query = head < heads.queries;
        const Index feature = (head - heads.queries) % heads.keys * size;
        if (head >= heads.queries + heads.keys) {
          for (int i = lane; i < size; i += SubGroup) {
            job.cache.write(job.cache.values, slot * job.cache.features + feature + i, x[i]);
          }
          return;
        }
        const Normalization norm = query ? job.query_norm : job.key_norm;
        const auto sum = [&](float part) {
          return sycl::reduce_over_group(item.get_sub_group(), part, sycl::plus<>());
        };
        const RowScaling scaling(norm, x, size, lane, SubGroup, sum);
        sycl::group_barrier(item.get_sub_group());
        const auto get = [&](int i) { return norm.weight == nullptr ? x[i] : scaling.apply(norm, x[i], i); };
        const auto put = [&](int i, float value) {
          if (query) {
            const auto periods = static_cast<float>(job.positions[row] / job.temperature_period);
            x[i] = value * job.score_scale * (1 + job.temperature * sycl::log1p(periods));
          } else {
            job.cache.write(job.cache.keys, (feature + i) * job.cache.slots + slot, value);
          }
        };
        const int half = job.half;
        for (int i = 2 * half + lane; i < size; i += SubGroup) put(i, get(i));
        for (int i = lane; i < half; i += SubGroup) {
          const float a = get(i);
          const float b = get(half + i);
          const float cosine = job.rotations[2 * row * half + i];
          const float sine = job.rotations[(2 * row + 1) * half + i];
          put(i, a * cosine - b * sine);
          put(half + i, b * cosine + a * sine);
        }
      });
}

// Launches a work-group for each query, which takes as many keys at a time as it has work-items. Each work-item scores
// one key, and then sums some of the values' components, under an online softmax.
template <int SubGroup>
void attend_to_cache(sycl::queue& queue, const Attention& job, Index rows, int items) {
  const sycl::range<3> local(1, 1, items);
  queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> weights(items, handler);
    const sycl::local_accessor<float> sums(job.heads.size, handler);
    handler.parallel_for(
        sycl::nd_range(sycl::range<3>(job.heads.queries, rows, items), local),
        [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
          const KvLayer& cache = job.cache;
          const auto head = static_cast<Index>(item.get_group(0));
          const auto row = static_cast<Index>(item.get_group(1));
          const int self = static_cast<int>(item.get_local_id(2));
          const int size = static_cast<int>(job.heads.size);
          const Index feature = head / (job.heads.queries / job.heads.keys) * size;
          const float* query = job.qkv + row * job.stride + head * size;
          const int end = job.first_slots[row] + job.positions[row] + 1;
          const int begin = job.window == 0 ? job.first_slots[row] : larger(job.first_slots[row], end - job.window);
          float peak = -std::numeric_limits<float>::infinity();
          float total = 0;
          for (int i = self; i < size; i += items) sums[i] = 0;
          for (int first = begin; first < end; first += items) {
            const int count = smaller(items, end - first);
            float score = -std::numeric_limits<float>::infinity();
            if (self < count) {
              score = 0;
              for (int i = 0; i < size; ++i) {
                score = sycl::fma(query[i], cache.read(cache.keys, (feature + i) * cache.slots + first + self), score);
              }
            }
            const float higher = larger(peak, sycl::reduce_over_group(item.get_group(), score, sycl::maximum<>()));
            const float decay = sycl::exp(peak - higher);
            peak = higher;
            weights[self] = sycl::exp(score - peak);
            sycl::group_barrier(item.get_group());
            total = total * decay + sycl::reduce_over_group(item.get_group(), weights[self], sycl::plus<>());
            for (int start = 0; start < size; start += items) {
              const int i = start + self;
              if (i >= size) continue;
              float sum = sums[i] * decay;
              for (int key = 0; key < count; ++key) {
                sum = sycl::fma(weights[key], cache.read(cache.values, (first + key) * cache.features + feature + i),
                                sum);
              }
              sums[i] = sum;
            }
            sycl::group_barrier(item.get_group());
          }
          for (int i = self; i < size; i += items)
            job.out[row * job.heads.query_width() + head * size + i] = sums[i] / total;
        });
  });
}

}  // namespace

void DeviceOps::mix(const Model<DeviceOps>::Layer& weights, Index layer, std::span<const Segment<KvCache>> segments,
                    float* qkv, float* out) {
  const Index rows = segments.back().first_row + segments.back().rows;
  if (layer == 0) {
    slots_on_host_.clear();
    for (const Segment<KvCache>& segment : segments) {
      slots_on_host_.insert(slots_on_host_.end(), segment.rows, static_cast<int32_t>(segment.cache->first_slot()));
    }
    device_->send(slots_on_host_, first_slots_.get());
  }
  const auto& attention = std::get<Model<DeviceOps>::Attention>(weights.mixer);
  const Heads& heads = attention.heads;
  // Returns the norm to apply to each head. A norm that is wider than a head is applied here instead.
  const auto of_each_head = [&](const auto& norm, float* x) {
    if (norm && norm->width() == heads.size) return norm->view();
    if (norm) normalize(*norm, {x, attention.inputs()}, rows, x);
    return Normalization{nullptr, nullptr, 1, false};
  };
  const Attention job = {.heads = heads,
                         .stride = attention.inputs(),
                         .cache = segments.front().cache->pool().layer(layer),
                         .positions = positions_.get(),
                         .first_slots = first_slots_.get(),
                         .rotations = attention.rope < 0 ? nullptr : rotations_[attention.rope].values,
                         .half = attention.rope < 0 ? 0 : static_cast<int>(rotations_[attention.rope].half),
                         .query_norm = of_each_head(attention.query_norm, qkv),
                         .key_norm = of_each_head(attention.key_norm, qkv + heads.query_width()),
                         .score_scale = attention.score_scale,
                         .temperature = attention.temperature,
                         .temperature_period = static_cast<int>(attention.temperature_period),
                         .window = static_cast<int>(std::min(attention.window, Index{1} << 30)),
                         .qkv = qkv,
                         .out = out};
  // In decoding there are few queries, so each gets as many work-items as the device can use.
  const Index share = std::max(heads.size, device_->wanted_items() / (rows * heads.queries));
  const int items = static_cast<int>(std::min(device_->work_group(), round_up(share, kLanes)));
  with_sub_group(device_->sub_group(), [&](auto size) {
    prepare_heads<size>(device_->queue(), job, rows);
    attend_to_cache<size>(device_->queue(), job, rows, items);
  });
}

void DeviceOps::copy_cache(const KvCache& from, KvCache& to) const {
  to.set_length(from.length());
  to.is_long = from.is_long;
  const Index source = from.first_slot();
  const Index target = to.first_slot();
  for (Index index = 0; from.length() > 0 && index < from.pool().layers(); ++index) {
    const KvLayer layer = from.pool().layer(index);
    device_->queue().parallel_for(sycl::range<2>(layer.features, from.length()), [=](sycl::id<2> id) {
      const auto key = static_cast<Index>(id[0] * layer.slots + id[1]);
      const auto value = static_cast<Index>(id[1] * layer.features + id[0]);
      layer.write(layer.keys, key + target, layer.read(layer.keys, key + source));
      layer.write(layer.values, value + target * layer.features,
                  layer.read(layer.values, value + source * layer.features));
    });
  }
}

}  // namespace woq::device
