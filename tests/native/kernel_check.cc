// kernel_check CASES: runs random calls on every instruction set that this CPU has, at several thread counts, against
// the oracle. Then fails each of a call's allocations in turn, and checks that idle threads sleep.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <map>
#include <new>
#include <thread>

#include "cpu/chooser.h"
#include "oracle.h"
#include "plain_case.h"

namespace {
thread_local int allocations_before_failure = -1;
}

void* operator new(size_t bytes) {
  const bool fail = allocations_before_failure >= 0 && allocations_before_failure-- == 0;
  if (void* memory = fail ? nullptr : std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }

namespace jax_deform::test {
namespace {

using namespace cpu;

// Starts a thread for each helper. With `busy`, it runs them on the caller instead, as a pool with a full queue does.
class Threads {
 public:
  Threads(int count, bool busy) : count_(count), busy_(busy) {}
  ~Threads() {
    for (std::thread& thread : threads_) thread.join();
  }

  ThreadPool pool() {
    return {count_, [this](std::function<void()> work) { busy_ ? work() : void(threads_.emplace_back(work)); }};
  }

 private:
  int count_;
  bool busy_;
  std::vector<std::thread> threads_;
};

std::map<std::string, int> planned;  // calls by the name of an algorithm

void Run(Case& c, const InstructionSet& instructions, int thread_count, bool busy) {
  Threads threads(thread_count, busy);
  const Geometry geometry = MakeGeometry(c.geometry);
  Buffers buffers;
  buffers.sampling.x = c.x.buffer(), buffers.sampling.offset = c.plain ? Buffer() : c.offset.buffer(),
  buffers.sampling.mask = c.mask.buffer();
  buffers.kernel = c.kernel.buffer(), buffers.bias = c.bias.buffer(), buffers.y = c.y.buffer();
  const auto run = [&](const Problem& problem) {
    const int cores = thread_count % 3 == 0 ? 2 : thread_count;  // A pool may be larger than the workspace expects.
    std::vector<unsigned char> workspace(WorkspaceBytes(problem, instructions, cores), 0xff);
    for (const Step& step : Plan(problem, instructions)) ++planned[step.algorithm];
    cpu::Run(problem, instructions, {workspace.data(), static_cast<int64_t>(workspace.size())}, threads.pool());
  };
  run(ForwardProblem(geometry, buffers, {true, c.predictor, false}));
  buffers.y = c.cotangent.buffer(), buffers.dkernel = c.dkernel.buffer(), buffers.dbias = c.dbias.buffer();
  buffers.sampling.dx = c.dx.buffer(), buffers.sampling.doffset = c.doffset.buffer();
  buffers.sampling.dmask = c.dmask.buffer();
  run(BackwardProblem(geometry, buffers, {true, c.predictor, false}));
}

bool Matches(const Case& c, const Expected& e) {
  const double tolerance = c.predictor ? 1e-5 : SupportOf(c.geometry) > 2 && c.x.dtype != Dtype::kFloat64 ? 2e-6 : 0;
  const auto matches = [&](const char* name, const Array& actual, const Values& expected, bool nan_is_unspecified) {
    double scale = 1;
    for (const double right : expected) scale = std::fmax(scale, std::abs(right));
    for (size_t i = 0; actual && i < expected.size(); ++i) {
      const double value = actual.Get(i), right = expected[i];
      const double allowed = actual.rounding() * std::abs(right) + tolerance * scale;
      if (std::isnan(right) ? nan_is_unspecified || std::isnan(value) : std::abs(value - right) <= allowed) continue;
      std::printf("%s[%zu] is %g, but must be %g\n", name, i, value, right);
      return false;
    }
    return true;
  };
  return matches("y", c.y, e.y, false) && matches("dx", c.dx, e.dx, false) &&
         matches("doffset", c.doffset, e.doffset, true) && matches("dmask", c.dmask, e.dmask, true) &&
         matches("dkernel", c.dkernel, e.dkernel, true) && matches("dbias", c.dbias, e.dbias, false);
}

// Exact sums hide their order, so this first gives the data more digits.
bool IgnoresThreadCount(Case alone, const InstructionSet& instructions, int thread_count) {
  for (Array* array : {&alone.x, &alone.cotangent}) {
    for (int64_t i = 0; i < array->size(); ++i)
      array->Set(i, SizeOf(array->dtype) == 2 ? std::ldexp(i % 7 - 3, i % 23 - 13) : std::sin(i));
  }
  Case shared = alone;
  Run(alone, instructions, 1, false);
  Run(shared, instructions, thread_count, false);
  for (const auto result : {&Case::y, &Case::dx, &Case::doffset, &Case::dmask, &Case::dkernel, &Case::dbias}) {
    const Values one = Decode(alone.*result), many = Decode(shared.*result);
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    if (std::equal(one.begin(), one.end(), many.begin(), same)) continue;
    std::printf("a result differs between 1 and %d threads\n", thread_count);
    return false;
  }
  return true;
}

std::vector<const InstructionSet*> RunnableSets() {
  std::vector<const InstructionSet*> sets;
  for (const InstructionSet& set : BuiltInstructionSets()) {
    if (&set <= &ChosenInstructionSet()) sets.push_back(&set);
  }
  return sets;
}

// Each failure must come back as an exception, with every helper released, until the call succeeds.
bool SurvivesFailedAllocations() {
  Case c = CaseMaker(0).Make(true);
  for (int successes = 0;; ++successes) {
    allocations_before_failure = successes;
    try {
      Run(c, ChosenInstructionSet(), 3, false);
      allocations_before_failure = -1;
      return successes > 0 && Matches(c, Compute(c));
    } catch (const std::bad_alloc&) {
    }
  }
}

// Leaves the helper idle between two rounds, and then the caller idle within a round. A thread that spun meanwhile
// would use as much processor time as the pause is long. Each round ends only if the helper wakes and takes one of its
// tasks.
bool IdleThreadsSleep() {
  constexpr std::chrono::duration<double> kPause(0.2);
  Threads threads(2, false);
  const ThreadPool pool = threads.pool();
  Team team(pool, 2, "idle");
  const auto round_with_both_threads = [&](std::chrono::duration<double> helper_pause) {
    std::atomic<int> started{0};
    team.Run(2, [&](int64_t, int worker) {
      for (++started; started < 2;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (worker > 0) std::this_thread::sleep_for(helper_pause);
    });
  };
  round_with_both_threads({});
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(kPause);
  round_with_both_threads(kPause);
  const double used = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  if (used < kPause.count() / 4) return true;
  std::printf("idle threads used %g seconds of processor time\n", used);
  return false;
}

// Half the samples of one long row of positions lie beyond an edge.
Case MakeCrowdedCase() {
  constexpr int64_t kPixels = 5000, kSamples = 60000;
  Case c;
  c.geometry = {{kPixels}, {1}, {kSamples}, {1}, {0}, {0}, {0}, {static_cast<int>(Boundary::kEdge)}, kLinear, {2}, {0}};
  c.batch = {2};
  c.x = c.dx = Array(Dtype::kFloat32, {2, kPixels, 2});
  c.offset = Array(Dtype::kFloat32, {2, kSamples, 1, 1, 1});
  c.y = c.cotangent = Array(Dtype::kFloat32, {2, kSamples, 2});
  for (Array* array : {&c.x, &c.cotangent, &c.offset}) {
    for (int64_t i = 0; i < array->size(); ++i)
      array->Set(i, array != &c.offset ? i % 3 : i % 2 ? -9 : i % kPixels / 4.0);
  }
  return c;
}

Case MakeCase(int seed) {
  if (seed == 20) return MakeCrowdedCase();
  if (seed % 23 == 7) return MakePlainCase(seed, false, Kind::kPredictor);
  if (seed % 7 < 2) return MakePlainCase(seed, seed % 4 == 0);
  return seed % 7 < 4 ? CaseMaker(seed, Kind::kNarrow).Make(seed % 5 == 0) : CaseMaker(seed).Make(seed % 10 == 0);
}

int Main(int cases) {
  int passed = 0, failed = 0;
  for (int seed = 0; seed < cases; ++seed) {
    const Case original = MakeCase(seed);
    const Expected expected = Compute(original);
    for (const InstructionSet* instructions : RunnableSets()) {
      Case c = original;
      Run(c, *instructions, 1 + (seed / 10 + passed) % 8, seed % 70 == 10);
      const bool matches = Matches(c, expected) && (seed % 10 > 0 || instructions != &ChosenInstructionSet() ||
                                                    IgnoresThreadCount(c, *instructions, 2 + seed / 10 % 7));
      if (!matches) std::printf("seed %d fails on %s\n", seed, instructions->name);
      ++(matches ? passed : failed);
    }
  }
  for (int seed = 0; seed < cases / 20; ++seed) {
    const bool same = IgnoresThreadCount(MakePlainCase(seed, true), ChosenInstructionSet(), 5);
    if (!same) std::printf("plain seed %d depends on the threads\n", seed);
    ++(same ? passed : failed);
  }
  for (const char* name : {"winograd", "plain", "tiles", "bands", "slabs", "crowds"}) {
    std::printf("%d calls planned %s\n", planned[name], name);
    ++(planned[name] > 0 ? passed : failed);
  }
  ++(SurvivesFailedAllocations() ? passed : failed);
  ++(IdleThreadsSleep() ? passed : failed);
  for (const InstructionSet* instructions : RunnableSets()) std::printf("ran %s\n", instructions->name);
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0;
}

}  // namespace
}  // namespace jax_deform::test

int main(int argc, char** argv) { return jax_deform::test::Main(argc > 1 ? std::atoi(argv[1]) : 300); }
