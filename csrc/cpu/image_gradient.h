// dx, and how its sums are divided among tasks: by parts of the channels first, and then by images.
//
// Threads that add to neighbouring cache lines of one pixel slow each other to a single thread's speed, because each
// core's prefetcher takes the other's lines. So where it fits, the sums are staged with each part as a plane of its
// own. Half-precision gradients are always staged, since they are summed in float32.
#pragma once

#include <algorithm>

#include "cpu/arena.h"
#include "cpu/locator.h"
#include "cpu/tiling.h"

namespace jax_deform::cpu {

template <class T>
class ImageGradient {
 public:
  ImageGradient(const Sizes& sizes, const Routines<T>& routines, Arena& arena)
      : sizes_(sizes),
        routines_(routines),
        capacity_(StagedImages(sizes)),
        staging_(arena.Take<T>(capacity_ * sizes.unshared_dx_size)) {}

  // Must come before anything below. Aims for `owners` tasks.
  void Attach(const Sampling& sampling, int owners, Team& team) {
    sampling_ = &sampling;
    lines_ = CeilDiv(sizes_.channels, kLine);
    parts_ = std::clamp(staging_ ? lines_ : lines_ / kUnstagedLines, 1, owners);
    image_sets_ = owners / parts_;
    if (!staging_) Clear(team, sampling.dx);
  }

  int tasks() const { return sampling_->dx ? parts_ * image_sets_ : 0; }

  // The most images between Begin and End.
  int64_t capacity() const { return staging_ ? capacity_ : sizes_.images; }

  void Begin(int64_t first_image, int64_t images, Team& team) {
    first_image_ = first_image, images_ = staging_ ? images : 0;
    Clear(team, staging_, images_ * sizes_.unshared_dx_size * sizeof(T));
  }

  // Adds this task's share of the samples of `span`, which `corners` and `cotangent` start at.
  void Add(int task, const Span& span, Corners<T> corners, Columns<const T> cotangent) const {
    const Operand& dx = sampling_->dx;
    if (dx.Example(span.image) % image_sets_ != task / parts_) return;
    const int begin = FirstChannel(task % parts_), end = FirstChannel(task % parts_ + 1);
    const Rows<T> sums = staging_ ? Plane(span.image - first_image_, task % parts_)
                                  : Rows<T>{static_cast<T*>(dx.At(dx.Start(span.image) + begin)), sizes_.channels};
    routines_.scatter(sizes_.rank, corners, span.count, {sizes_.channels, sizes_.groups, sizes_.taps}, begin, end,
                      cotangent, sums);
  }

  void End(Team& team) const {
    const Operand& dx = sampling_->dx;
    const int64_t pixels = sampling_->geometry.input_pixels, channels = sizes_.channels;
    ForEachChunk(team, images_ * pixels, channels * sizeof(T), [&](int64_t begin, int64_t end) {
      ForEachImage(pixels, begin, end, [&](const Span& span) {
        for (int part = 0; part < parts_; ++part) {
          const Rows<T> plane = Plane(span.image, part).From(span.first);
          const int64_t start = dx.Start(first_image_ + span.image) + span.first * channels + FirstChannel(part);
          const int rows = parts_ == 1 ? 1 : span.count;
          const Index length = plane.stride * (span.count / rows);
          for (int i = 0; i < rows; ++i) routines_.write(plane[i], length, dx.dtype, dx.At(start + i * channels));
        }
      });
    });
  }

 private:
  static constexpr int kLine = kCacheLine / sizeof(T);
  static constexpr int kUnstagedLines = 8;  // the narrowest part worth a task of its own without staging
  static constexpr int64_t kStagingBytes = 2 << 20, kLargestStagedImageBytes = 24 << 20;

  static int64_t StagedImages(const Sizes& sizes) {
    const int64_t bytes = sizes.unshared_dx_size * sizeof(T);
    if (bytes == 0 || (bytes > kLargestStagedImageBytes && !sizes.half_dx)) return 0;
    return std::max<int64_t>(1, std::min(kStagingBytes / bytes, sizes.images));
  }

  int FirstChannel(int part) const { return std::min(lines_ * part / parts_ * kLine, sizes_.channels); }

  Rows<T> Plane(int64_t image, int part) const {
    return {staging_ + image * sizes_.unshared_dx_size + int64_t{FirstChannel(part)} * sampling_->geometry.input_pixels,
            FirstChannel(part + 1) - FirstChannel(part)};
  }

  const Sizes sizes_;
  const Routines<T>& routines_;
  const int64_t capacity_;
  T* const staging_;
  const Sampling* sampling_ = nullptr;
  int lines_ = 0, parts_ = 0, image_sets_ = 0;
  int64_t first_image_ = 0, images_ = 0;  // those being staged
};

}  // namespace jax_deform::cpu
