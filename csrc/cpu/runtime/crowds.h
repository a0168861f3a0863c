// A crowd is a very large number of terms on one element of an image's gradient, as when offsets diverge towards an
// edge. Shapes cannot show a crowd, and its float32 sum drifts: by 0.1% after 33,000 terms at worst.
//
// So one sample in every kPollSpacing is polled: its corners are looked up and counted. Which samples those are depends
// on the shapes alone. The few pixels that many polls meet are then summed again, in double. This file knows one group
// of one pixel's channels only by a number, which is called its key.
#pragma once

#include <atomic>
#include <map>

#include "cpu/runtime/tiling.h"

namespace jax_deform::cpu {

// Polls find a pixel with this many terms about half the time. They then almost never miss a pixel with 33,000 terms.
constexpr int kCrowdTerms = 14 << 10;
constexpr int kPollSpacing = 512;

// Poll number `poll` meets one of kPollSpacing consecutive samples, chosen at random so that no pattern escapes.
inline int64_t PolledSample(int64_t poll, uint64_t seed) {
  uint64_t bits = (poll + (seed << 40) + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
  return poll * kPollSpacing + static_cast<int64_t>((bits >> 32) * kPollSpacing >> 32);
}

class Crowds {
 public:
  static constexpr int64_t kMostKeys = 1 << 20;   // the most keys that are worth counting in one call of Find
  static constexpr int64_t kSmallSums = 1 << 17;  // So many sums stay in the L2 cache.

  // One call of Find counts about `keys` keys. There is room for `sums` sums, or for kSmallSums if that is more.
  Crowds(int64_t keys, int64_t sums, Arena& arena)
      : bits_(64 - __builtin_clzll(std::clamp<int64_t>(keys, 256, kMostKeys) / 4)),
        capacity_(std::max(sums, kSmallSums)),
        counters_(arena.Take<std::atomic<uint32_t>>(int64_t{1} << bits_)),
        sums_(arena.Take<double>(capacity_)) {}

  // The most crowds that polls which count `keys` keys can find.
  static int64_t MostCrowds(int64_t keys) { return keys / kLeastCount; }
  int64_t capacity() const { return capacity_; }

  // Returns the crowded keys in ascending order. poll(begin, end, worker, count) must call count(key) for each corner
  // of the samples that those polls meet.
  template <class Poll>
  std::vector<int64_t> Find(int64_t polls, Team& team, const Poll& poll) {
    // Keys are first counted in a hash table of counters. A key whose counter reaches kLeastCount is a suspect. With
    // too many keys for the table, all would be suspects, so the keys are then divided among several sweeps over the
    // polls.
    const int64_t fitting = int64_t{kLeastCount / 4} << bits_;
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
      // Keys share counters, even with the keys of other images. So the suspects are counted again exactly, and an
      // image's crowds do not depend on its batch.
      std::map<int64_t, uint32_t> counts;
      poll_own(0, tally.has_suspects ? polls : 0, 0, [&](int64_t key) {
        if (IsSuspect(key)) ++counts[key];
      });
      for (const auto [key, count] : counts) {
        if (count >= kLeastCount) crowded.push_back(key);
      }
      ++sweep;
    }
    std::sort(crowded.begin(), crowded.end());
    for (const int64_t key : crowded) CounterOf(key) = kLeastCount;  // Add skips what is not a suspect.
    return crowded;
  }

  // Opens `width` sums for each of some keys that Find gave. The sums must fit in capacity(). The terms will come from
  // `items` output pixels or bins.
  void Begin(const int64_t* keys, int64_t count, int64_t width, int64_t items, Team& team) {
    keys_ = keys, key_count_ = count, width_ = width;
    shares_ = std::clamp<int64_t>(std::min(kSmallSums / (count * width), items / 256), 1, kMaxThreads);
    Clear(team, sums_, shares_ * count * width * sizeof(double));
  }

  // add(begin, end, worker, sums_of) must add those items' terms to sums_of(key), wherever that is not null.
  template <class AddTerms>
  void Add(int64_t items, Team& team, const AddTerms& add) const {
    team.Run(shares_, [&](int64_t share, int worker) {
      const int64_t each = items / shares_, *const end = keys_ + key_count_;
      add(each * share, share + 1 < shares_ ? each * (share + 1) : items, worker, [&](int64_t key) -> double* {
        const int64_t* found = IsSuspect(key) ? std::lower_bound(keys_, end, key) : end;
        return found < end && *found == key ? sums_ + (share * key_count_ + (found - keys_)) * width_ : nullptr;
      });
    });
  }

  // Calls write(key, its totals, worker) for each key.
  template <class Write>
  void End(Team& team, const Write& write) const {
    team.Run(key_count_, [&](int64_t i, int worker) {
      double* const totals = sums_ + i * width_;
      for (int64_t share = 1; share < shares_; ++share) {
        for (int64_t j = 0; j < width_; ++j) totals[j] += totals[share * key_count_ * width_ + j];
      }
      write(keys_[i], totals, worker);
    });
  }

 private:
  static constexpr uint32_t kLeastCount = kCrowdTerms / kPollSpacing;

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
        if (CounterOf(key).fetch_add(1, std::memory_order_relaxed) + 1 == kLeastCount) suspected = true;
      });
      keys += own;
    });
    return {keys, suspected};
  }

  static uint64_t Hash(int64_t key) { return key * 0x9e3779b97f4a7c15; }
  std::atomic<uint32_t>& CounterOf(int64_t key) const { return counters_[Hash(key) >> (64 - bits_)]; }
  bool IsSuspect(int64_t key) const { return CounterOf(key).load(std::memory_order_relaxed) >= kLeastCount; }

  const int bits_;
  const int64_t capacity_;
  std::atomic<uint32_t>* const counters_;
  double* const sums_;
  // These describe the sums that Begin has opened. Each share of the samples has sums of its own.
  const int64_t* keys_ = nullptr;
  int64_t key_count_ = 0, width_ = 0, shares_ = 0;
};

}  // namespace jax_deform::cpu
