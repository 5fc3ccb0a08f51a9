// Compares the speed of woq's thread pool with a static OpenMP schedule, on two threads:
//
//   cmake -S . -B build/pool -DWOQ_PYTHON=OFF -DWOQ_BENCHMARKS=ON && cmake --build build/pool
//   build/pool/pool_speed
//
// A slow core is simulated: after each item, the second thread waits as long as the item took.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <random>
#include <thread>
#include <vector>

#include "cpu/dispatch.h"
#include "ops/matmul.h"

namespace {

using namespace woq;
using Clock = std::chrono::steady_clock;

constexpr Index kN = 5632;
constexpr Index kK = 2048;

class TwoThreads : public ThreadTeam {
 public:
  TwoThreads(bool openmp, bool slowed) : ThreadTeam(2), openmp_(openmp), slowed_(slowed) {}

  void for_each(Index count, Task task) const override {
    const auto caller = std::this_thread::get_id();
    const auto timed = [&](Index item) {
      if (!slowed_ || std::this_thread::get_id() == caller) return task(item);
      const auto started = Clock::now();
      task(item);
      for (const auto until = started + 2 * (Clock::now() - started); Clock::now() < until;) {
      }
    };
    if (!openmp_) return ThreadTeam::for_each(count, timed);
#pragma omp parallel for schedule(static) num_threads(2) if (count > 1)
    for (Index item = 0; item < count; ++item) timed(item);
  }

 private:
  bool openmp_, slowed_;
};

double seconds(const ThreadTeam& team, const std::vector<PackedMatrix>& weights, Index m) {
  const auto isas = all_isas();
  const Isa& best = *std::find_if(isas.rbegin(), isas.rend(), [](const Isa& isa) { return isa.usable(); });
  const Matmul matmul{best.gemm(Compute::kInt8), team};
  std::vector<float> x(m * kK, 0.5F);
  std::vector<float> out(m * kN);
  std::this_thread::sleep_for(std::chrono::milliseconds(30));  // lets the previous run's threads stop spinning
  matmul(x.data(), m, weights[0], nullptr, out.data());
  const auto started = Clock::now();
  for (size_t i = 0; i < (m == 1 ? 3 * weights.size() : 3); ++i) {
    matmul(x.data(), m, weights[i % weights.size()], nullptr, out.data());
  }
  return std::chrono::duration<double>(Clock::now() - started).count();
}

}  // namespace

int main() {
  std::vector<std::byte> codes(kN * kK / 2);
  std::ranges::generate(codes, [random = std::minstd_rand()]() mutable { return static_cast<std::byte>(random()); });
  const std::vector<std::byte> scales(kN * kK / 128 * 2, std::byte{0x3c});
  const std::vector<uint8_t> zeros(kN * kK / 128, 7);
  std::vector<PackedMatrix> weights;
  for (int copy = 0; copy < 48; ++copy) {
    weights.emplace_back(StoredWeight{kN, kK, 4, 128, FloatType::kBf16, codes.data(), scales.data(), zeros.data()},
                         ThreadTeam(1));
  }
  for (const bool slowed : {true, false}) {
    for (const Index m : {512, 1}) {
      std::vector<double> ratios;
      for (int round = 0; round < 15; ++round) {
        ratios.push_back(seconds(TwoThreads(true, slowed), weights, m) /
                         seconds(TwoThreads(false, slowed), weights, m));
      }
      std::ranges::sort(ratios);
      std::printf("%s, M = %td: the pool is %.2f times as fast as OpenMP\n",
                  slowed ? "one thread slowed" : "equal threads", m, ratios[ratios.size() / 2]);
    }
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::seconds(2));
  std::printf("idle for 2 s: %.2f ms of CPU time\n", 1e3 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC);
}
