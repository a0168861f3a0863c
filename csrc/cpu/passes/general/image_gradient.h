// dx, and how its sums are divided among tasks: by parts of the channels first, and then by bands of pixels.
//
// Threads that add to neighbouring cache lines of one pixel slow each other to a single thread's speed, because each
// core's prefetcher takes the other's lines. So where it fits and pays, the sums are staged: kept in the workspace,
// with each part as a plane of its own, and copied to dx at the end. Half-precision gradients are always staged, since
// they are summed in float32.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/runtime/arena.h"
#include "cpu/runtime/long_sum.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/terms.h"

namespace jax_deform::cpu {

template <class T>
class ImageGradient {
 public:
  ImageGradient(const Problem& problem, const Routines<T>& routines, Arena& arena)
      : p_(problem),
        routines_(routines),
        capacity_(StagedImages(problem)),
        staging_(arena.Take<T>(capacity_ * p_.dx.example_size)),
        size_(capacity_ ? capacity_ * p_.dx.example_size : p_.dx.size()),
        totals_(size_, MeanTerms(p_), arena) {}

  // Must be called first. Aims for `owners` tasks.
  void Divide(int owners) {
    lines_ = CeilDiv(p_.channels, kLine);
    parts_ = IsWorthParts(p_)
                 ? std::clamp(staging_ ? std::max(lines_ / kStagedLines, 2) : lines_ / kUnstagedLines, 1, owners)
                 : 1;
    bands_ = owners / parts_;
    in_place_ = parts_ == 1 && p_.dx.dtype == kDtypeOf<T> && p_.dx.term_count <= 1;
    cuts_.assign(bands_ + 1, INT64_MAX), cuts_[0] = 0;
    polled_.reserve(kPollsPerBand * bands_);
  }

  int tasks() const { return p_.dx ? parts_ * bands_ : 0; }

  // Cuts the pixels of the whole batch into bands that get about equal shares of a slab, judging by a few corners.
  void ChooseBands(int64_t begin, int rows, Corners<T> corners) {
    if (!p_.dx || bands_ == 1) return;
    const int64_t polls = kPollsPerBand * bands_, points = ChannelsOf(p_).points();
    polled_.clear();
    for (int64_t i = 0; i < polls; ++i) {
      // A pseudo-random place within each stretch keeps the polls from all meeting one tap or one column.
      const int64_t stretch = CeilDiv(rows * points, polls), point = i * stretch + i * 2654435761 % stretch;
      int pixel = kOutside;
      for (int j = 0; j < 1 << p_.sizes.rank && point < rows * points && pixel == kOutside; ++j)
        pixel = corners.pixel[j * corners.stride + point];
      if (pixel != kOutside)
        polled_.push_back(FirstPixel((begin + point / points) / p_.geometry.output_pixels) + pixel);
    }
    std::sort(polled_.begin(), polled_.end());
    for (int band = 1; band < bands_ && !polled_.empty(); ++band) cuts_[band] = polled_[polled_.size() * band / bands_];
  }

  // The most images between Begin and End, and the most output pixels between two calls of Bank.
  int64_t capacity() const { return capacity_ ? capacity_ : p_.images; }
  int64_t most_rows() const {
    if (!totals_) return INT64_MAX;
    const int64_t worth_a_pass = std::max<int64_t>(size_ / p_.sizes.column_size(), kShortSum);
    const int64_t rows = std::max(static_cast<int64_t>(kShortSum / TermsPerRow(p_)), worth_a_pass);
    return BanksAgainstCrowds(p_) ? std::min(rows, kCrowdTerms / MostTermsPerRow(p_)) : rows;
  }

  // Without staging, the sums of all images are in dx itself, and only the first images start them.
  void Begin(int64_t first_image, int64_t images, Team& team) {
    first_image_ = first_image, images_ = staging_ ? images : 0;
    if (!staging_ && first_image > 0) return;
    sums_ = staging_ && !in_place_ ? staging_ : static_cast<T*>(p_.dx.At(p_.dx.Start(first_image)));
    Clear(team, sums_, OpenSums() * sizeof(T));
    totals_.Begin(sums_, team);
  }

  void Bank(int64_t rows, Team& team) { totals_.Bank(static_cast<double>(rows) / most_rows(), 0, OpenSums(), team); }

  // Adds this task's share of the samples of `span`, which `corners` and `cotangent` start at.
  void Add(int task, const Span& span, Corners<T> corners, Columns<const T> cotangent,
           ScatterScratch<T> scratch) const {
    const Operand& dx = p_.dx;
    const auto cut = [&](int band) {
      return static_cast<int>(std::clamp<int64_t>(cuts_[band] - FirstPixel(span.image), 0, p_.geometry.input_pixels));
    };
    const int part = task % parts_, band = task / parts_;
    const Share share{FirstChannel(part), FirstChannel(part + 1), cut(band), cut(band + 1)};
    if (share.first_pixel == share.end_pixel) return;
    const Rows<T> sums = staging_
                             ? Plane(span.image - first_image_, part)
                             : Rows<T>{static_cast<T*>(dx.At(dx.Start(span.image) + share.first_channel)), p_.channels};
    if (bands_ <= 2) scratch.list = nullptr;
    routines_.sampling.scatter(p_.sizes.rank, corners, span.count, ChannelsOf(p_), share, cotangent, sums, scratch);
  }

  void End(int64_t end_image, Team& team) const {
    if (staging_ || end_image == p_.images) totals_.End(OpenSums(), team);
    const Operand& dx = p_.dx;
    const int64_t pixels = p_.geometry.input_pixels, channels = p_.channels;
    ForEachChunk(team, in_place_ ? 0 : images_ * pixels, channels * sizeof(T), [&](int64_t begin, int64_t end) {
      ForEachImage(pixels, begin, end, [&](const Span& span) {
        for (int part = 0; part < parts_; ++part) {
          const Rows<T> plane = Plane(span.image, part).From(span.first);
          const int64_t start = dx.Start(first_image_ + span.image) + span.first * channels + FirstChannel(part);
          routines_.sampling.write_rows(plane, span.count, plane.stride, dx.dtype, dx.At(start), channels);
        }
      });
    });
  }

 private:
  static constexpr int kLine = kCacheLine / sizeof(T);
  // The narrowest parts worth a task of their own, in cache lines. A staged pixel may always be halved.
  static constexpr int kStagedLines = 4, kUnstagedLines = 8;
  static constexpr int64_t kStagingBytes = 2 << 20, kLargestStagedImageBytes = 24 << 20;

  static constexpr int kPollsPerBand = 24;

  // Parts cost a copy of dx, or else narrow writes to dx. Only many terms for each pixel repay either.
  static bool IsWorthParts(const Problem& p) {
    const double terms = TermsPerRow(p) * p.geometry.output_pixels;
    return p.channels > kLine && p.group_width() > kFewChannels && terms > 16;
  }

  static int64_t StagedImages(const Problem& p) {
    const int64_t bytes = p.dx.example_size * sizeof(T);
    const bool half = SizeOf(p.dx.dtype) < int{sizeof(T)};
    if (!p.dx || p.dx.examples != p.images || (bytes > kLargestStagedImageBytes && !half)) return 0;
    // Without x, dx may be a forward result, whose bits would show where in its batch the banking periods fall.
    if (BanksAgainstCrowds(p) || (HasLongSums(p) && !p.x)) return 1;
    return std::max<int64_t>(1, std::min(kStagingBytes / bytes, p.images));
  }

  int64_t OpenSums() const { return staging_ ? images_ * p_.dx.example_size : size_; }

  int64_t FirstPixel(int64_t image) const { return p_.dx.Example(image) * p_.geometry.input_pixels; }

  int FirstChannel(int part) const { return std::min(lines_ * part / parts_ * kLine, p_.channels); }

  Rows<T> Plane(int64_t image, int part) const {
    return {sums_ + image * p_.dx.example_size + int64_t{FirstChannel(part)} * p_.geometry.input_pixels,
            FirstChannel(part + 1) - FirstChannel(part)};
  }

  const Problem& p_;
  const Routines<T> routines_;
  const int64_t capacity_;
  T* const staging_;
  const int64_t size_;  // of the sums
  LongSum<T> totals_;
  T* sums_ = nullptr;
  bool in_place_ = false;  // whether the staged images are summed in dx itself, which one part allows
  int lines_ = 0, parts_ = 0, bands_ = 0;
  std::vector<int64_t> cuts_, polled_;
  int64_t first_image_ = 0, images_ = 0;  // those being staged
};

}  // namespace jax_deform::cpu
