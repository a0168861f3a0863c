// The sampling engine as the algorithms see it. engine/footprints.h defines its terms.
//
// A sampler locates one part of the groups at a time, where a part is a run of consecutive groups. Every pointer to an
// image or to columns that a sampler is given points at the part's first channel.
#pragma once

#include <cmath>

#include "common/coordinates.h"
#include "cpu/engine/footprints.h"
#include "cpu/runtime/tiling.h"
#include "cpu/samples/blocks.h"

namespace jax_deform::cpu {

// The distances, in elements, between two pixels of an image and between two of its groups.
struct ImageLayout {
  Index pixel_stride, group_stride;

  static ImageLayout Of(const Sampling& call) { return {call.channels, call.group_width()}; }
};

// Whether an int can number the elements of an image. Otherwise corner indices count pixels, and a part is one group.
inline bool HasSmallImages(const Sampling& call) {
  return int64_t{call.geometry.input_pixels} * call.channels <= INT32_MAX / 2;
}

// The most groups, up to `most`, that divide the call's groups and whose samples of one output pixel fit in a block.
inline int PartGroups(const Sampling& call, int64_t most = kBlockSamples) {
  const int fitting = HasSmallImages(call) ? std::min(call.groups, kBlockSamples / call.geometry.taps) : 1;
  int groups = static_cast<int>(std::max<int64_t>(std::min<int64_t>(most, fitting), 1));
  while (call.groups % groups) --groups;
  return groups;
}

template <class T>
struct LocatedBlock : Block, Footprints<T> {
  using Block::count;  // of output pixels
  // The block holds these of each output pixel's samples. A window of more than kBlockSamples taps takes several
  // blocks.
  Range samples;
  int phase_in_samples;  // where the block starts in the arrays of the sampler's Pattern
  bool finite_offsets;

  const Footprints<T>& footprints() const { return *this; }
};

template <class T>
class Sampler {
 public:
  // One thread's memory.
  struct Scratch {
    Slot<T>* slots;
    T *offset, *mask;
    double* double_offset;
    int* step;
    GradientScratch<T> gradients;
  };

  Sampler(const Sampling& call, const Routines<T>& routines, ImageLayout layout, int part_groups, Arena& arena)
      : call_(call),
        g_(call.geometry),
        routines_(routines),
        layout_(layout),
        scale_(HasSmallImages(call) ? 1 : layout.pixel_stride),
        part_groups_(part_groups),
        part_samples_(part_groups * g_.taps),
        blocks_(g_, block_pixels()),
        pattern_stride_(PaddedRow<int>(Index{blocks_.pattern_pixels()} * part_samples_ + kSampleAlignment)),
        pattern_(arena.Take<int>((3 * g_.rank + 1) * pattern_stride_)),
        column_(arena.Take<Index>(block_pixels() * part_samples_)),
        ones_(arena.Take<T>(2 * kSlotLength)) {}

  int part_groups() const { return part_groups_; }
  // Algorithms hold a block's columns in scratch, so a block of very wide pixels has few of them. With a single tap,
  // 16 vectors of pixels are enough to repay starting the loops, and more would crowd the L1 cache.
  int block_pixels() const {
    constexpr int kMostElements = 1 << 18;
    const int most = std::min(kBlockSamples / part_samples_, std::max(16 * routines_.products.lanes, 128));
    return std::max(std::min(most, kMostElements / (g_.taps * call_.channels)), 1);
  }
  Index scale() const { return scale_; }
  const Blocks& blocks() const { return blocks_; }

  Scratch Take(Arena& arena, bool for_gradients) const {
    const int length = for_gradients ? kSlotLength : 0;
    return {arena.Take<Slot<T>>(g_.rank * g_.support() + RowCount()),
            arena.Take<T>(kSlotLength * g_.rank),
            arena.Take<T>(kSlotLength),
            arena.Take<double>(kSlotLength * g_.rank),
            arena.Take<int>(kSlotLength * g_.rank),
            {arena.Take<T>(length * g_.rank), arena.Take<T>(length),
             arena.Take<T[kSlotLength]>(for_gradients ? RowCount() * g_.support() : 0)}};
  }

  // Must be called once, before any block is located. The strides are those of the samples' results or cotangents,
  // between two output pixels and between two taps. With a `tap_stride` of 0, Sample sums each window's taps.
  void Prepare(Index pixel_stride, Index tap_stride) {
    std::fill_n(ones_, kSlotLength, T{1});
    summed_ = tap_stride ? 1 : g_.taps;
    const bool taps_follow = part_groups_ == 1 && (g_.taps == 1 || tap_stride == call_.group_width());
    column_run_ = !taps_follow ? 1 : pixel_stride == Index{g_.taps} * call_.group_width() ? kBlockSamples : g_.taps;
    const int pixels = std::min(blocks_.pattern_pixels(), g_.output_pixels);
    for (int tap = 0; tap < g_.taps; ++tap) {
      int in_window[kMaxRank], in_pattern[kMaxRank];
      Unravel(g_.rank, tap, g_.kernel_shape, in_window);
      const Level& level = g_.LevelOf(tap);
      for (int s = tap, window = 0; s < pixels * part_samples_ + kSampleAlignment; s += g_.taps, ++window) {
        const int pixel = window / part_groups_, group = window % part_groups_;
        if (group == 0) blocks_.InPattern(pixel, in_pattern);
        if (pixel < block_pixels()) column_[s] = pixel * pixel_stride + tap * tap_stride + group * call_.group_width();
        Index pitch = layout_.pixel_stride / scale_;
        PatternArray(3)[s] = static_cast<int>(level.first_pixel * pitch + group * layout_.group_stride);
        for (int axis = g_.rank; axis-- > 0; pitch *= level.shape[axis]) {
          const Index along = axis * pattern_stride_ + s;
          PatternArray(0)[along] = in_pattern[axis] * g_.strides[axis] + g_.TapStep(axis, in_window[axis]);
          PatternArray(1)[along] = level.shape[axis];
          PatternArray(2)[along] = static_cast<int>(pitch);
        }
      }
    }
    for (int axis = 0; axis < g_.rank; ++axis) {
      rules_[axis].boundary = g_.boundary[axis];
      rules_[axis].least_weight = g_.filters[axis].never_negative ? 0 : -INFINITY;
      rules_[axis].fits_filter = std::all_of(g_.levels, g_.levels + g_.level_count,
                                             [&](const Level& level) { return level.shape[axis] >= g_.support(); });
      for (int i = 0; i < g_.support(); ++i) {
        for (int k = 0; k < 2 * g_.support(); ++k)
          rules_[axis].polynomials[k % 2][i][k / 2] = g_.filters[axis].Coefficient<T>(i, k / 2, k % 2);
      }
    }
  }

  // Calls body(located block) for the output pixels [begin, end), in the part that starts at `group`. Differentiate
  // needs the blocks to be located in detail.
  template <class Body>
  void ForEachBlock(int64_t begin, int64_t end, int group, bool in_detail, const Scratch& scratch,
                    const Body& body) const {
    const int rank = g_.rank, support = g_.support(), width = call_.group_width();
    Slot<T>*const axes = scratch.slots, *const rows = rank == 2 ? axes : axes + rank * support;
    const bool adjacent = layout_.pixel_stride == width && part_groups_ == 1 && scale_ == 1;
    LocatedBlock<T> block{{},
                          {0, rank, support, RowCount(), width, scale_, adjacent, ImageIsCold(), axes, rows,
                           axes + (rank - 1) * support, ones_, column_, true, column_run_},
                          {},
                          0,
                          false};
    blocks_.ForEach(begin, end, block, [&] {
      for (int first = 0; first < part_samples_; first += kBlockSamples) {
        block.samples = {group * g_.taps + first, std::min(kBlockSamples, part_samples_ - first)};
        block.Footprints<T>::count = block.count * block.samples.count, block.column = column_ + first;
        block.phase_in_samples = block.phase * part_samples_ + first;
        Locate(block, in_detail, scratch);
        body(block);
      }
    });
  }

  Band Reach(const LocatedBlock<T>& block) const { return Loops(kLocateLoops).reach(block); }

  // footprints.h describes the next three.
  void Sample(LocatedBlock<T>& block, Dtype dtype, const void* image, T* columns, const Scratch& scratch) const {
    if (Loops(kSampleLoops)(block, dtype, image, summed_, columns, false)) return;
    Locate(block, true, scratch);
    Loops(kSampleLoops)(block, dtype, image, summed_, columns, true);
  }

  bool Differentiate(const LocatedBlock<T>& block, Dtype dtype, const void* image, const T* cotangent, T* columns,
                     T* dx, const Scratch& scratch) const {
    return Loops(kDifferentiateLoops)(block, dtype, image, cotangent, columns, dx, scratch.gradients);
  }

  void Scatter(LocatedBlock<T>& block, const T* cotangent, T* dx, const Band* band, bool careful,
               const Scratch& scratch) const {
    if (careful) Locate(block, true, scratch);
    Loops(kScatterLoops)(block, cotangent, dx, band, careful);
  }

  // Whether the block's offsets and masks are all finite.
  bool IsFinite(const LocatedBlock<T>& block) const {
    const Index count = call_.mask ? block.footprints().count : 0;
    return block.finite_offsets && routines_.conversions.are_moderate({block.mask, 0}, 1, count);
  }

  // Writes the block's doffset or dmask, with `per_sample` values for each sample, to an array that is laid out like
  // that operand. The block's first output pixel starts at element `start` of the array.
  void Write(const LocatedBlock<T>& block, const T* values, int per_sample, Dtype dtype, void* array,
             int64_t start) const {
    const Index width = Index{block.samples.count} * per_sample, stride = Index{call_.samples_per_pixel()} * per_sample;
    start += Index{block.samples.first} * per_sample;
    routines_.conversions.write_rows({values, width}, block.count, width, dtype,
                                     static_cast<char*>(array) + start * SizeOf(dtype), stride);
    FetchRowsAhead<true>(array, dtype, start + block.count * stride, block.count, width, stride);
  }

  // The same for a gradient, if it is wanted. Output pixels must not share it.
  void Write(const LocatedBlock<T>& block, const T* values, int per_sample, const PerPixelOperand& gradient) const {
    if (!gradient) return;
    const int64_t start = gradient.Start(block.image) + int64_t{block.first} * call_.samples_per_pixel() * per_sample;
    Write(block, values, per_sample, gradient.dtype, gradient.data, start);
  }

 private:
  template <class Tables>
  const auto& Loops(const Tables& tables) const {
    return tables[routines_.instructions.vector_set]->template Of<T>();
  }

  bool ImageIsCold() const {
    constexpr int64_t kCachedElements = 1 << 19;
    return int64_t{g_.input_pixels} * call_.channels > kCachedElements &&
           int64_t{g_.output_pixels} * g_.taps <= 2 * int64_t{g_.input_pixels};
  }
  int RowCount() const { return g_.corners() / g_.support(); }
  int* PatternArray(int number) const { return pattern_ + number * g_.rank * pattern_stride_; }

  void Locate(LocatedBlock<T>& block, bool in_detail, const Scratch& scratch) const {
    const int rank = g_.rank, phase = block.phase_in_samples;
    if (call_.mask) block.mask = Read(call_.mask, block, 1, scratch.mask);
    Pattern pattern{PatternArray(0) + phase,
                    PatternArray(1) + phase,
                    PatternArray(2) + phase,
                    PatternArray(3) + phase,
                    pattern_stride_,
                    pattern_stride_,
                    {}};
    for (int axis = 0; axis < rank; ++axis) pattern.window_start[axis] = g_.WindowStart(axis, block.origin[axis]);
    const auto locate = [&](const T* offsets) {
      block.finite_offsets = Loops(kLocateLoops).locate(block, pattern, rules_, offsets, in_detail);
    };
    const bool fits_sums = !call_.offset || SizeOf(call_.offset.dtype) <= int{sizeof(T)};
    if (fits_sums) locate(Read(call_.offset, block, rank, scratch.offset));
    if (!fits_sums || (!block.finite_offsets && std::any_of(g_.boundary, g_.boundary + rank, IsPeriodic)))
      locate(MoveWholePixelsToSteps(block, pattern, scratch));
  }

  // For offsets that the loops would round, which are float64 ones on narrower data and far ones on a periodic axis. In
  // double, this adds each offset's whole pixels to a copy of the pattern's steps. Returns what is left of the offsets.
  const T* MoveWholePixelsToSteps(const LocatedBlock<T>& block, Pattern& pattern, const Scratch& scratch) const {
    const double* const offsets = Read(call_.offset, block, g_.rank, scratch.double_offset);
    for (int axis = 0; axis < g_.rank; ++axis) {
      for (Index s = 0; s < RoundUp(block.footprints().count, kSampleAlignment); ++s) {
        const Index along = axis * pattern.stride + s;
        double offset = offsets[s * g_.rank + axis];
        if (IsPeriodic(g_.boundary[axis]) && IsFar(offset))
          offset = Unwind(offset, Period(g_.boundary[axis], pattern.size[along]));
        if (std::isfinite(offset)) offset = std::clamp<double>(offset, -kFarOffset, kFarOffset);
        // An offset that T holds stays as it is, so that its result does not depend on the other samples of the block.
        const bool stays = !std::isfinite(offset) || static_cast<T>(offset) == offset;
        scratch.offset[s * g_.rank + axis] = stays ? static_cast<T>(offset) : RoundedFraction(offset);
        scratch.step[axis * kSlotLength + s] = pattern.step[along] + (stays ? 0 : FloorToInt(offset));
      }
    }
    pattern.step = scratch.step;
    pattern.step_stride = kSlotLength;
    return scratch.offset;
  }

  // Rounding must not carry a fraction to 1, or onto the half at which a filter of odd support moves to the next pixel.
  static T RoundedFraction(double offset) {
    const double whole = std::floor(offset);
    const T rounded = static_cast<T>(offset - whole);
    const bool too_far = rounded == 1 || (rounded == T{0.5} && offset != whole + 0.5);
    return too_far ? std::nextafter(rounded, T(rounded < 1 && offset > whole + 0.5)) : rounded;
  }

  // The block's values of an offset or a mask, up to a multiple of kSampleAlignment samples. They are the operand's own
  // elements where those will do, and otherwise a copy in `scratch`. An absent offset reads as zeros.
  template <class Real>
  const Real* Read(const PerPixelOperand& operand, const LocatedBlock<T>& block, int per_sample, Real* scratch) const {
    const Index width = Index{block.samples.count} * per_sample, stride = Index{call_.samples_per_pixel()} * per_sample;
    const Index padded = RoundUp(block.footprints().count, kSampleAlignment) * per_sample;
    const Real* values = scratch;
    blocks_.ForEachStretch(block, operand, stride, [&](const Stretch& stretch) {
      const int64_t start = stretch.start + Index{block.samples.first} * per_sample;
      if (operand.dtype == kDtypeOf<Real> && stretch.count == block.count && stretch.stride == width &&
          start + padded <= operand.size()) {
        values = static_cast<const Real*>(operand.At(start));
      } else if (operand) {
        FetchRowsAhead<false>(operand.data, operand.dtype, start + stretch.count * stride,
                              stretch.stride ? stretch.count : 0, width, stride);
        Routines<Real>{routines_.instructions}.conversions.read_rows(operand.dtype, operand.At(start), stretch.stride,
                                                                     stretch.count, width,
                                                                     {scratch + stretch.first * width, width});
      }
    });
    if (values == scratch) std::fill(scratch + (operand ? block.count * width : 0), scratch + padded, Real{0});
    return values;
  }

  const Sampling& call_;
  const Geometry& g_;
  const Routines<T> routines_;
  const ImageLayout layout_;
  const Index scale_;
  const int part_groups_, part_samples_;  // The second counts a part's samples of one output pixel.
  const Blocks blocks_;
  const Index pattern_stride_;
  int* const pattern_;  // the arrays of a Pattern, one after another
  Index* const column_;
  // These stand in for an absent mask. There are two blocks' worth because the loops prefetch a block ahead, and
  // prefetching a cache line that another thread writes would slow both threads.
  T* const ones_;
  AxisRule<T> rules_[kMaxRank];
  int summed_ = 1, column_run_ = 1;
};

}  // namespace jax_deform::cpu
