// Causal attention on the device, for any head size.
#include <algorithm>

#include "sycl/device_ops.h"

namespace woq::device {
namespace {

struct Attention {
  Shape shape;
  KvLayer cache;
  const int32_t *positions, *first_slots;  // for each row
  const float* rotations;                  // or null
  Normalization query_norm, key_norm;      // with a null weight if there is none
  float score_scale;
  int window;
  float *qkv, *out;
};

// A sub-group for each head of Q, K and V. Queries are normalized, rotated and scaled in place, and the rest go to
// the cache.
template <int SubGroup>
void prepare_heads(sycl::queue& queue, const Attention& job, Index rows) {
  const sycl::range<3> global(rows, job.shape.heads + 2 * job.shape.kv_heads, SubGroup);
  queue.parallel_for(
      sycl::nd_range(global, {1, 1, SubGroup}), [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
        const Shape& shape = job.shape;
        const auto row = static_cast<Index>(item.get_group(0));
        const auto head = static_cast<Index>(item.get_group(1));
        const int lane = static_cast<int>(item.get_local_id(2));
        const int size = static_cast<int>(shape.head_size);
        const Index slot = job.first_slots[row] + job.positions[row];
        float* x = job.qkv + row * shape.qkv_width() + head * size;
        const bool query = head < shape.heads;
        const Index feature = (head - shape.heads) % shape.kv_heads * size;
        if (head >= shape.heads + shape.kv_heads) {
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
            x[i] = value * job.score_scale;
          } else {
            job.cache.write(job.cache.keys, (feature + i) * job.cache.slots + slot, value);
          }
        };
        const int half = size / 2;
        for (int i = lane; i < (job.rotations == nullptr ? size : half); i += SubGroup) {
          if (job.rotations == nullptr) {
            put(i, get(i));
            continue;
          }
          const float a = get(i);
          const float b = get(half + i);
          const float cosine = job.rotations[row * size + i];
          const float sine = job.rotations[row * size + half + i];
          put(i, a * cosine - b * sine);
          put(half + i, b * cosine + a * sine);
        }
      });
}

// A work-group for each query. It takes as many keys at a time as it has work-items: each scores one key, and then
// each sums some of the values' components, under an online softmax.
template <int SubGroup>
void attend_to_cache(sycl::queue& queue, const Attention& job, Index rows, int items) {
  const sycl::range<3> local(1, 1, items);
  queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> weights(items, handler);
    const sycl::local_accessor<float> sums(job.shape.head_size, handler);
    handler.parallel_for(
        sycl::nd_range(sycl::range<3>(job.shape.heads, rows, items), local),
        [=](sycl::nd_item<3> item) [[sycl::reqd_sub_group_size(SubGroup)]] {
          const KvLayer& cache = job.cache;
          const auto head = static_cast<Index>(item.get_group(0));
          const auto row = static_cast<Index>(item.get_group(1));
          const int self = static_cast<int>(item.get_local_id(2));
          const int size = static_cast<int>(job.shape.head_size);
          const Index feature = head / (job.shape.heads / job.shape.kv_heads) * size;
          const float* query = job.qkv + row * job.shape.qkv_width() + head * size;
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
            job.out[row * job.shape.query_width() + head * size + i] = sums[i] / total;
        });
  });
}

}  // namespace

void DeviceOps::attend(const Model<DeviceOps>& model, Index layer, std::span<const Segment<KvCache>> segments,
                       float* qkv, float* out) {
  const Index rows = segments.back().first_row + segments.back().rows;
  if (layer == 0) {
    slots_on_host_.clear();
    for (const Segment<KvCache>& segment : segments) {
      slots_on_host_.insert(slots_on_host_.end(), segment.rows, static_cast<int32_t>(segment.cache->first_slot()));
    }
    device_->send(slots_on_host_, first_slots_.get());
  }
  const auto& weights = model.layers[layer];
  const auto view = [](const auto& norm) { return norm ? norm->view() : Normalization{nullptr, nullptr, 1, false}; };
  const Attention job = {.shape = model.shape,
                         .cache = segments.front().cache->pool().layer(layer),
                         .positions = positions_.get(),
                         .first_slots = first_slots_.get(),
                         .rotations = rotations_,
                         .query_norm = view(weights.query_norm),
                         .key_norm = view(weights.key_norm),
                         .score_scale = weights.score_scale,
                         .window = static_cast<int>(std::min(weights.window, Index{1} << 30)),
                         .qkv = qkv,
                         .out = out};
  // In decoding there are few queries, so each gets as many work-items as the device can use.
  const Index share = std::max(model.shape.head_size, device_->wanted_items() / (rows * model.shape.heads));
  const int items = static_cast<int>(std::min(device_->work_group(), round_up(share, kLanes)));
  with_sub_group(device_->sub_group(), [&](auto size) {
    prepare_heads<size>(device_->queue(), job, rows);
    attend_to_cache<size>(device_->queue(), job, rows, items);
  });
}

void DeviceOps::copy_cache(const KvCache& from, KvCache& to) const {
  to.set_length(from.length());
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
