#include "cpu/runtime/team.h"

#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

namespace jax_deform::cpu {
namespace {

double Now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// Lets threads wait for a condition on atomic variables.
//
// Most waits last microseconds, which is less than waking a thread takes, so a thread spins at first. It then sleeps,
// because spinning uses up a container's CPU quota and takes time from whatever else shares the core.
class Signal {
 public:
  template <class Condition>
  void WaitUntil(const Condition& holds) {
    if (holds()) return;
    for (const double sleep_time = Now() + kSpinSeconds; Now() < sleep_time;) {
      std::this_thread::yield();
      if (holds()) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, holds);
    --sleepers_;
  }

  // Call this after making the condition hold. A thread counts itself as a sleeper before its last test of the
  // condition, so either this sees the count or that test sees the change.
  void Notify() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  static constexpr double kSpinSeconds = 500e-6;

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace

// A ticket is the number of a task, counted through all the rounds. So a slow helper cannot take a task of a round that
// has ended.
struct Team::State {
  std::atomic<int64_t> issued{0}, taken{0}, finished{0};
  std::atomic<bool> closed{false};
  const Task* task = nullptr;  // `task` and `first_ticket` change only while no ticket is open.
  int64_t first_ticket = 0;
  std::thread::id caller = std::this_thread::get_id();
  std::fenv_t environment;
  Signal for_helpers;  // A round has begun, or the team has closed.
  Signal for_caller;   // The round has ended.

  // Returns false if no ticket is open.
  bool RunOne(int worker) {
    int64_t ticket = taken;
    if (ticket >= issued) return false;
    if (taken.compare_exchange_strong(ticket, ticket + 1)) {
      (*task)(ticket - first_ticket, worker);
      if (++finished == issued) for_caller.Notify();
    }
    return true;
  }

  void Help(int worker) {
    // A pool whose queue is full runs work at once, on the caller, which must not wait here.
    if (std::this_thread::get_id() == caller) return;
    // A helper takes on the caller's floating-point mode, because results must not depend on whether a thread treats
    // subnormal numbers as zero.
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&environment);
    while (!closed) {
      if (!RunOne(worker)) for_helpers.WaitUntil([this] { return taken < issued || closed; });
    }
    std::fesetenv(&own);
  }
};

Team::Team(const ThreadPool& pool, int size) : pool_(pool), size_(size), state_(std::make_shared<State>()) {
  std::fegetenv(&state_->environment);
}

// This constructor delegates to the other so that, if scheduling a helper throws, the destructor runs and releases the
// earlier helpers.
Team::Team(const ThreadPool& pool, int size, const char* algorithm) : Team(pool, size) {
  if (pool.observer) {
    record_ = {algorithm, size, -Now(), {}};
    return;
  }
  for (int worker = 1; worker < size; ++worker) pool.schedule([state = state_, worker] { state->Help(worker); });
}

Team::~Team() {
  state_->closed = true;
  state_->for_helpers.Notify();
}

void Team::Report() {
  if (!pool_.observer) return;
  record_.seconds += Now();
  pool_.observer(std::move(record_));
}

void Team::RunRound(int64_t count, const Task& task) {
  if (pool_.observer) {
    std::vector<double>& seconds = record_.rounds.emplace_back(count);
    double time = Now();
    for (int64_t i = 0; i < count; ++i) {
      task(i, 0);
      const double start = std::exchange(time, Now());
      seconds[i] = time - start;
    }
    return;
  }
  State& state = *state_;
  state.task = &task;
  state.first_ticket = state.issued;
  state.issued += count;
  state.for_helpers.Notify();
  while (state.RunOne(0)) continue;
  state.for_caller.WaitUntil([&] { return state.finished == state.issued; });
}

void Team::RunInRuns(int64_t count, const Task& task) {
  struct alignas(64) Cursor {
    std::atomic<int64_t> next;
  };
  const auto start = [&](int run) { return count * run / size_; };
  std::vector<Cursor> cursors(size_);
  for (int run = 0; run < size_; ++run) cursors[run].next = start(run);
  Run(count, [&](int64_t, int worker) {
    for (int run = worker;; run = (run + 1) % size_) {
      std::atomic<int64_t>& next = cursors[run].next;
      if (next >= start(run + 1)) continue;
      if (const int64_t number = next++; number < start(run + 1)) return task(number, worker);
    }
  });
}

}  // namespace jax_deform::cpu
