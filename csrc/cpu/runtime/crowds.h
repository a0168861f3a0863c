// A crowd is a very large number of terms on one element of an image's gradient, as when offsets diverge towards an
// edge. Shapes cannot show a crowd, and its float32 sum drifts: by 0.1% after 33,000 terms at worst.
//
// So a pass polls one sample in some hundreds, in places that depend on shapes alone. The few pixels that many polls
// meet are then summed again, in double. A pixel, or one group of its channels, is known here only by a number, its
// key.
#pragma once

#include <atomic>
#include <map>

#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {

// Polls should find a pixel with this many terms about half the time. They then all but never miss 33,000.
constexpr int kCrowdTerms = 14 << 10;
constexpr int kPollSpacing = 512;

// Poll number `poll` meets one of `spacing` consecutive samples, chosen at random so that no pattern escapes.
inline int64_t PolledSample(int64_t poll, int spacing, uint64_t seed) {
  uint64_t bits = (poll + (seed << 40) + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
  return poll * spacing + static_cast<int64_t>((bits >> 32) * spacing >> 32);
}

class Crowds {
 public:
  static constexpr int64_t kMostKeys = 1 << 20;  // that are worth giving to one call of Find

  // One call of Find counts about `keys` keys. A crowd has `width` sums.
  Crowds(int64_t keys, int64_t width, Arena& arena)
      : bits_(64 - __builtin_clzll(std::clamp<int64_t>(keys, 256, kMostKeys) / 4)),
        width_(width),
        counters_(arena.Take<std::atomic<uint32_t>>(int64_t{1} << bits_)),
        sums_(arena.Take<double>(std::max(kMostSums, width))) {}

  // The crowded keys, in order. poll(begin, end, worker, count) calls count(key) for each term of those polls' samples.
  template <class Poll>
  std::vector<int64_t> Find(int64_t polls, int spacing, Team& team, const Poll& poll) {
    least_count_ = kCrowdTerms / spacing;
    // Too many keys for the counters would all be suspects. They are then counted in sweeps, each of its own keys.
    const int64_t fitting = int64_t{least_count_ / 4} << bits_;
    std::vector<int64_t> crowded;
    for (int64_t sweep = 0, sweeps = 1; sweep < sweeps;) {
      const auto poll_own = [&](int64_t begin, int64_t end, int worker, const auto& count) {
        poll(begin, end, worker, [&](int64_t key) {
          if (sweeps == 1 || (Hash(key) >> 8 & 0xffffff) % sweeps == static_cast<uint64_t>(sweep)) count(key);
        });
      };
      const Tally tally = Count(polls, team, poll_own);
      if (sweeps == 1 && tally.keys > fitting) {
        sweeps = CeilDiv(tally.keys, fitting);
        continue;
      }
      // Keys share counters, even with other images' keys. Counting the suspects exactly leaves the batch no influence.
      std::map<int64_t, uint32_t> counts;
      poll_own(0, tally.has_suspects ? polls : 0, 0, [&](int64_t key) {
        if (IsSuspect(key)) ++counts[key];
      });
      for (const auto [key, count] : counts) {
        if (count >= least_count_) crowded.push_back(key);
      }
      ++sweep;
    }
    std::sort(crowded.begin(), crowded.end());
    for (const int64_t key : crowded) CounterOf(key) = least_count_;  // Sum skips what is not a suspect.
    return crowded;
  }

  // Sums some of the keys that Find gave, over `items` items. add(begin, end, worker, sums_of) adds those items' terms
  // to sums_of(key), unless that is null. write(key, sums, worker) then gets each key's totals.
  template <class Add, class Write>
  void Sum(const int64_t* keys, int64_t count, int64_t items, Team& team, const Add& add, const Write& write) const {
    // As many keys at a time as fit. If there is room, shares of the items have sums of their own.
    const int64_t most_sums = std::max(kMostSums, width_), at_once = most_sums / width_;
    for (const int64_t *first = keys, *end; first < keys + count; first = end) {
      end = first + std::min<int64_t>(at_once, keys + count - first);
      const int64_t size = (end - first) * width_,
                    shares = std::clamp<int64_t>(std::min(most_sums / size, items / 256), 1, kMaxThreads);
      team.Run(shares, [&](int64_t share, int worker) {
        double* const own = sums_ + share * size;
        std::fill_n(own, size, 0.0);
        add(items / shares * share, share + 1 < shares ? items / shares * (share + 1) : items, worker,
            [&](int64_t key) -> double* {
              const int64_t* found = IsSuspect(key) ? std::lower_bound(first, end, key) : end;
              return found < end && *found == key ? own + (found - first) * width_ : nullptr;
            });
      });
      team.Run(end - first, [&](int64_t i, int worker) {
        double* const totals = sums_ + i * width_;
        for (int64_t share = 1; share < shares; ++share) {
          for (int64_t j = 0; j < width_; ++j) totals[j] += totals[share * size + j];
        }
        write(first[i], totals, worker);
      });
    }
  }

 private:
  static constexpr int64_t kMostSums = 1 << 17;

  struct Tally {
    int64_t keys;
    bool has_suspects;
  };

  template <class Poll>
  Tally Count(int64_t polls, Team& team, const Poll& poll) const {
    constexpr int64_t kPollsPerTask = 64;
    Clear(team, counters_, sizeof(uint32_t) << bits_);
    std::atomic<int64_t> keys{0};
    std::atomic<bool> suspected{false};
    team.Run(CeilDiv(polls, kPollsPerTask), [&](int64_t task, int worker) {
      int64_t own = 0;
      poll(task * kPollsPerTask, std::min((task + 1) * kPollsPerTask, polls), worker, [&](int64_t key) {
        ++own;
        if (CounterOf(key).fetch_add(1, std::memory_order_relaxed) + 1 == least_count_) suspected = true;
      });
      keys += own;
    });
    return {keys, suspected};
  }

  static uint64_t Hash(int64_t key) { return key * 0x9e3779b97f4a7c15; }
  std::atomic<uint32_t>& CounterOf(int64_t key) const { return counters_[Hash(key) >> (64 - bits_)]; }
  bool IsSuspect(int64_t key) const { return CounterOf(key).load(std::memory_order_relaxed) >= least_count_; }

  const int bits_;
  const int64_t width_;
  std::atomic<uint32_t>* const counters_;
  double* const sums_;
  uint32_t least_count_ = 0;
};

}  // namespace jax_deform::cpu
