// Runs a call's tasks on the calling thread and on helpers borrowed from XLA's pool.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace jax_deform::cpu {

struct ThreadPool {
  int threads;
  std::function<void(std::function<void()>)> schedule;
};

// The handler itself runs on the pool, so waiting for a helper to start could deadlock. Instead the caller takes tasks
// too, and waits only for those that a helper has begun. Helpers stay between rounds, which may be microseconds apart.
class Team {
 public:
  Team(const ThreadPool& pool, int size);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  int size() const { return size_; }

  // Calls body(task, worker) for each task below `count`, starting them in order. `body` must not throw.
  // Each thread has its own `worker`, which is below size().
  template <class Body>
  void Run(int64_t count, const Body& body) {
    RunRound(count, std::cref(body));
  }

 private:
  struct State;
  using Task = std::function<void(int64_t, int)>;

  explicit Team(int size);
  void RunRound(int64_t count, const Task& task);

  int size_;
  std::shared_ptr<State> state_;  // A helper may start after the call has returned.
};

}  // namespace jax_deform::cpu
