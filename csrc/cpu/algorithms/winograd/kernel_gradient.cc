// A predictor's dkernel, by Winograd's algorithm. At each point it sums, over the tiles, the transformed inputs times
// the transformed cotangents. One inverse transform then gives the taps.
//
// It takes a slab of tiles at a time, in two rounds. In the first, tasks transform tiles, and in the second they
// multiply at points. A NaN or inf may have reached taps that it should not, so the algorithm gives up at a result that
// is huge or not finite.
#include <atomic>

#include "cpu/algorithms/winograd/tiles.h"
#include "cpu/runtime/long_sum.h"

namespace jax_deform::cpu {
namespace winograd {
namespace {

constexpr int64_t kSlabBytes = 8 << 20;
constexpr int kLeastSlabTiles = 32, kMostSlabTiles = 128;
constexpr int kTapOutputs = 32;  // in one task of the inverse transform

// The products' vectors run across the input channels, since predictors have odd numbers of outputs. A column is one
// lane of those vectors. A slice's last vector repeats some channels of the one before if they do not fill it.
class KernelGradient {
 public:
  KernelGradient(const Problem& problem, const InstructionSet& instructions, int threads, Arena& arena)
      : p_(problem),
        routines_{instructions},
        loops_(*kWinogradLoops[instructions.vector_set]),
        lanes_(routines_.products.lanes),
        panel_width_(routines_.products.panel_width),
        tiles_(p_.geometry, false),
        outputs_(p_.sizes.features),
        slice_columns_(RoundUp(p_.channels, lanes_)),
        columns_(tiles_.slices() * slice_columns_),
        run_tiles_(p_.run_length * tiles_.per_image()),
        slab_tiles_(SlabTiles()),
        cotangent_row_(PaddedRow<float>(outputs_)),
        input_point_(PaddedRow<float>(Index{slab_tiles_} * columns_)),
        cotangent_point_(PaddedRow<float>(slab_tiles_ * cotangent_row_)),
        sums_point_(PaddedRow<float>(Index{outputs_} * columns_)),
        input_points_(arena.Take<float>(kTilePoints * input_point_)),
        cotangent_points_(arena.Take<float>(kTilePoints * cotangent_point_)),
        sums_(arena.Take<float>(kTilePoints * sums_point_)),
        zeros_(arena.Take<float>(std::max(p_.channels, outputs_))),
        dkernel_(p_.dkernel.size(), run_tiles_ / slab_tiles_ / kShortSum + 1, arena),
        scratch_(ForEachThread(threads, [&] { return arena.Take<float>((kTileTaps + 1) * kTapOutputs * lanes_); })) {}

  static int UsefulThreads(const Problem& problem) { return cpu::UsefulThreads(problem); }
  const char* product_name() const { return "matrix"; }

  bool Run(Team& team) {
    std::fill_n(zeros_, std::max(p_.channels, outputs_), 0.f);
    Clear(team, p_.dkernel);
    dkernel_.Begin(p_.dkernel.data, team);
    const int64_t slabs = CeilDiv<int64_t>(run_tiles_, slab_tiles_), even_tiles = CeilDiv(run_tiles_, slabs);
    for (int64_t image = 0; image < p_.images; image += p_.run_length) {
      for (int64_t slab = 0; slab < slabs && !gave_up_; ++slab) {
        const int count = static_cast<int>(std::min(even_tiles, run_tiles_ - slab * even_tiles));
        AddSlab(image * tiles_.per_image() + slab * even_tiles, count, slab % kShortSum > 0, team);
        if ((slab + 1) % kShortSum == 0 || slab + 1 == slabs) AddTaps(image, team);
      }
    }
    dkernel_.End(p_.dkernel.size(), team);
    return !gave_up_;
  }

 private:
  int SlabTiles() const {
    const int64_t fitting = kSlabBytes / (kTilePoints * sizeof(float) * (columns_ + outputs_));
    return static_cast<int>(std::min(std::clamp<int64_t>(fitting, kLeastSlabTiles, kMostSlabTiles), run_tiles_));
  }

  // The inputs' points and the sums are both [point][panel][row][column], where a row is a tile or an output.
  Index InPanels(int rows, int row, int column) const {
    const int panel = column - column % panel_width_;
    return Index{panel} * rows + row * std::min(panel_width_, columns_ - panel) + column - panel;
  }

  void AddSlab(int64_t first, int count, bool accumulate, Team& team) const {
    const int per_task = CeilDiv(count, 4 * team.size());
    team.Run(CeilDiv(count, per_task), [&](int task, int) {
      for (int i = task * per_task; i < std::min((task + 1) * per_task, count); ++i) Transform(tiles_.At(first + i), i);
    });
    const int panels = CeilDiv(columns_, panel_width_), parts = std::min(panels, CeilDiv(4 * team.size(), kTilePoints));
    team.Run(kTilePoints * parts, [&](int task, int) {
      for (int panel = panels * (task % parts) / parts; panel < panels * (task % parts + 1) / parts; ++panel)
        Multiply(task / parts, panel * panel_width_, count, accumulate);
    });
  }

  void Transform(const Tile& tile, int row) const {
    void* starts[kTilePoints];
    for (int slice = 0, column = 0; slice < tiles_.slices(); ++slice) {
      tiles_.ListInputs(tile, slice, p_.x, p_.channels, zeros_, starts);
      ForEachVector({0, p_.channels}, lanes_, [&](int channel) {
        const Rows<float> points{input_points_ + InPanels(slab_tiles_, row, column), input_point_};
        loops_.from_inputs({starts, p_.x.dtype, channel}, points, nullptr, nullptr);
        column += lanes_;
      });
    }
    tiles_.ListOutputs(tile, p_.y, outputs_, zeros_, starts);
    ForEachVector({0, outputs_}, lanes_, [&](int output) {
      loops_.from_outputs({starts, p_.y.dtype, output},
                          {cotangent_points_ + row * cotangent_row_ + output, cotangent_point_});
    });
  }

  void Multiply(int point, int column, int tiles, bool accumulate) const {
    const int width = std::min(panel_width_, columns_ - column), lines = tiles * width * sizeof(float) / kCacheLine;
    const float* panel = input_points_ + point * input_point_ + InPanels(slab_tiles_, 0, column);
    const Runs<float> a{cotangent_points_ + point * cotangent_point_, 1, 0};
    const Rows<float> c{sums_ + point * sums_point_ + InPanels(outputs_, 0, column), width};
    const Prefetch next_panel{panel + slab_tiles_ * width, kCacheLine, CeilDiv(lines, outputs_), lines};
    routines_.products.multiply_panel({a, cotangent_row_, panel, c, outputs_, width, 1, tiles, accumulate, next_panel});
  }

  void AddTaps(int64_t image, Team& team) {
    const int pieces = CeilDiv(outputs_, kTapOutputs);
    team.Run(columns_ / lanes_ * pieces, [&](int task, int worker) {
      const int column = task / pieces * lanes_, first = task % pieces * kTapOutputs;
      const int count = std::min(kTapOutputs, outputs_ - first), tap_size = kTapOutputs * lanes_;
      float *const taps = scratch_[worker], *const swapped = taps + kTileTaps * tap_size;
      for (int i = 0; i < count; ++i)
        loops_.to_taps({sums_ + InPanels(outputs_, first + i, column), sums_point_}, {taps + i * lanes_, tap_size});

      const int channel = column % slice_columns_, repeated = std::max(channel + lanes_ - p_.channels, 0);
      for (int i = 0; i < kTileTaps; ++i) {
        if (!routines_.conversions.are_moderate({taps + i * tap_size, lanes_}, count, lanes_)) gave_up_ = true;
        routines_.products.transpose({taps + i * tap_size + repeated, lanes_}, count, lanes_ - repeated,
                                     {swapped, count});
        const int64_t tap = column / slice_columns_ * kTileTaps + i;
        const int64_t start = p_.dkernel.Start(image) + (tap * p_.channels + channel) * outputs_ + first;
        for (int j = 0; j < lanes_ - repeated; ++j) dkernel_.Add(start + j * outputs_, swapped + j * count, count);
      }
    });
  }

  const Problem& p_;
  const Routines<float> routines_;
  const WinogradLoops& loops_;
  const int lanes_, panel_width_;
  const Tiles tiles_;
  const int outputs_, slice_columns_, columns_;
  const int64_t run_tiles_;  // of the images that share a kernel
  const int slab_tiles_;
  const Index cotangent_row_, input_point_, cotangent_point_, sums_point_;  // strides
  float *const input_points_, *const cotangent_points_, *const sums_, *const zeros_;
  LongSum<float> dkernel_;
  const std::vector<float*> scratch_;
  std::atomic<bool> gave_up_{false};
};

Results Takes(const Problem& p, const InstructionSet& instructions) { return Repays(p, instructions) ? kDkernel : 0; }

}  // namespace
}  // namespace winograd

extern constexpr Algorithm<Problem> kWinogradKernelGradient =
    AlgorithmOf<winograd::KernelGradient>::Named("winograd", winograd::Takes, Role::kMayGiveUp);

}  // namespace jax_deform::cpu
