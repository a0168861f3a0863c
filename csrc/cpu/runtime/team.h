// Runs a call's tasks on the calling thread and on helpers borrowed from XLA's pool.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace jax_deform::cpu {

// What one team did. A round is a set of independent tasks, and starts when the round before has ended.
struct TeamRecord {
  const char* algorithm;
  int threads;
  double seconds;                           // from the team's start to its end, rounds included
  std::vector<std::vector<double>> rounds;  // the seconds of each task
};

struct ThreadPool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
  // With an observer, a team divides its work as for `threads` threads, but runs and times every task on the caller.
  std::function<void(TeamRecord)> observer = nullptr;
};

// A team is the calling thread and its helpers. The handler itself runs on the pool, so waiting for a helper to start
// could deadlock. Instead the caller takes tasks too, and waits only for the tasks that a helper has begun. Helpers
// stay with the team between rounds, which may be microseconds apart. A thread that stays idle sleeps.
class Team {
 public:
  Team(const ThreadPool& pool, int size, const char* algorithm);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  int size() const { return size_; }

  // Calls body(task, worker) for each task below `count`, starting the tasks in order. `body` must not throw.
  // Each thread has its own `worker`, which is below size().
  template <class Body>
  void Run(int64_t count, const Body& body) {
    RunRound(count, std::cref(body));
  }

  // Like Run, for tasks whose neighbours read the same memory. Each thread goes through its own range of consecutive
  // tasks, and then helps with the other threads' ranges.
  template <class Body>
  void RunNeighbours(int64_t count, const Body& body) {
    RunInRuns(count, std::cref(body));
  }

  // Hands the record to the pool's observer, if there is one.
  void Report();

 private:
  struct State;
  using Task = std::function<void(int64_t, int)>;

  Team(const ThreadPool& pool, int size);
  void RunRound(int64_t count, const Task& task);
  void RunInRuns(int64_t count, const Task& task);

  const ThreadPool& pool_;
  int size_;
  std::shared_ptr<State> state_;  // A helper may start after the call has returned.
  TeamRecord record_{};
};

}  // namespace jax_deform::cpu
