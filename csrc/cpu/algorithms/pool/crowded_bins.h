// Sums those pixels of dx again that very many bins cover, as the boxes that pad a list do. See runtime/crowds.h.
#pragma once

#include <optional>

#include "cpu/algorithms/pool/bins.h"
#include "cpu/runtime/crowds.h"

namespace jax_deform::cpu::pool {

// A key numbers one group of one pixel of dx, in the order of memory.
template <class T>
class CrowdedBins {
 public:
  // `may_drift` says that dx is summed in T alone, with no totals in double.
  CrowdedBins(const Pooling& p, const Routines<T>& routines, bool may_drift, Arena& arena)
      : p_(p), routines_(routines), width_(p.channels / p.groups), bins_(p.images_per_example * p.bins) {
    constexpr int kPixelsPerPoll = 64;  // a generous guess
    const int64_t keys = Polls() * kPixelsPerPoll;
    // The room is taken even without `may_drift`, so that a workspace for a large batch also serves a small one.
    if (p.dx && !p.float64 && bins_ > kCrowdTerms)
      crowds_.emplace(keys, (Crowds::MostCrowds(keys) + 1) * width_, arena);
    if (!may_drift) crowds_.reset();
  }

  void Patch(std::vector<Scratch<T>>& scratch, Team& team) {
    for (int64_t first = 0; crowds_ && first < p_.images; first += p_.images_per_example) {
      const auto poll = [&](int64_t begin, int64_t end, int worker, const auto& count) {
        for (int64_t i = begin; i < end; ++i) {
          const int group = static_cast<int>(i % p_.groups);
          const int64_t bin = PolledSample(i / p_.groups, group);
          if (bin < bins_) ForEachTerm(first, bin, group, scratch[worker], [&](int64_t key, T) { count(key); });
        }
      };
      const auto add = [&](int64_t begin, int64_t end, int worker, const auto& sums_of) {
        for (int64_t bin = begin; bin < end; ++bin) AddBin(first, bin, scratch[worker], sums_of);
      };
      const std::vector<int64_t> keys = crowds_->Find(Polls(), team, poll);
      // Only bins that cover more pixels than the guess can have more crowds than there is room for.
      for (size_t done = 0, at_once = crowds_->capacity() / width_; done < keys.size(); done += at_once) {
        crowds_->Begin(keys.data() + done, std::min(at_once, keys.size() - done), width_, bins_, team);
        crowds_->Add(bins_, team, add);
        crowds_->End(team, [&](int64_t key, const double* sums, int) {
          std::copy_n(sums, width_, static_cast<T*>(p_.dx.At(key * width_)));
        });
      }
    }
  }

 private:
  int64_t Polls() const { return CeilDiv<int64_t>(bins_, kPollSpacing) * p_.groups; }

  // Calls body(key, weight) for each pixel under a bin. Bins are numbered on from those of `first_image`.
  template <class Body>
  void ForEachTerm(int64_t first_image, int64_t number, int group, Scratch<T>& scratch, const Body& body) const {
    const Bin bin(p_, Starts(p_, first_image + number / p_.bins), number % p_.bins);
    const T mean = scratch.Find(bin, group), scale = mean * static_cast<T>(bin.Mask(group));
    if (!bin.is_own() || mean != mean) return;
    const Index row_keys = Index{p_.shape[1]} * p_.groups;
    const int64_t first = p_.dx.Start(first_image) / width_ + Index{bin.plane()} * p_.shape[0] * row_keys + group;
    ForEachPixel(Region<T>{scratch.rows.values(), scratch.columns.values(), row_keys, p_.groups, 1},
                 [&](Index key, T weight) { body(first + key, scale * weight); });
  }

  template <class SumsOf>
  void AddBin(int64_t first_image, int64_t bin, Scratch<T>& scratch, const SumsOf& sums_of) const {
    const Operand& from = p_.cotangent;
    const int64_t start = from.Start(first_image + bin / p_.bins) + bin % p_.bins * p_.channels;
    routines_.conversions.read(from.dtype, from.At(start), p_.channels, scratch.cotangent);
    for (int group = 0; group < p_.groups; ++group) {
      ForEachTerm(first_image, bin, group, scratch, [&](int64_t key, double weight) {
        double* sums = sums_of(key);
        for (int c = 0; sums && c < width_; ++c) sums[c] += weight * scratch.cotangent[group * width_ + c];
      });
    }
  }

  const Pooling& p_;
  const Routines<T> routines_;
  const int width_;
  const int64_t bins_;  // of the images that share an example of dx
  std::optional<Crowds> crowds_;
};

}  // namespace jax_deform::cpu::pool
