// XLA's results and temporaries are often freshly mapped, so a call pays for faulting their pages in.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <vector>

#include "common/batch.h"
#include "cpu/runtime/team.h"

namespace jax_deform::cpu {

constexpr int64_t kHugePage = 2 << 20;

struct Memory {
  void* data;
  int64_t bytes;

  Memory(void* data, int64_t bytes) : data(data), bytes(bytes) {}
  Memory(const Operand& operand) : Memory(operand.data, operand.size() * SizeOf(operand.dtype)) {}

  // The huge pages that lie wholly inside.
  char* first_page() const {
    return reinterpret_cast<char*>(RoundUp<uintptr_t>(reinterpret_cast<uintptr_t>(data), kHugePage));
  }
  int64_t pages() const { return std::max<int64_t>(static_cast<char*>(data) + bytes - first_page(), 0) / kHugePage; }
};

// Asks for huge pages, because memory takes ten times as long to fault in by small pages.
inline void PreferHugePages([[maybe_unused]] Memory memory) {
#ifdef MADV_HUGEPAGE
  if (memory.pages() > 0) madvise(memory.first_page(), memory.pages() * kHugePage, MADV_HUGEPAGE);  // It may refuse.
#endif
}

// Makes all the threads fault the buffers' pages in together, and changes no value. Otherwise an algorithm's first
// tasks would each meet many fresh pages, and keep the other threads waiting.
inline void FaultIn(Team& team, const std::vector<Memory>& buffers) {
  // A buffer's two ends, outside its huge pages, have so many small pages that each end takes several tasks.
  constexpr int64_t kEndTasks = 8, kSmallPage = 4096;
  const auto tasks_of = [](const Memory& memory) {
    return memory.bytes < kHugePage ? 0 : 2 * kEndTasks + memory.bytes / kHugePage;
  };
  int64_t tasks = 0;
  for (const Memory& memory : buffers) tasks += tasks_of(memory);
  team.Run(tasks, [&](int64_t task, int) {
    const Memory* memory = buffers.data();
    for (; task >= tasks_of(*memory); ++memory) task -= tasks_of(*memory);
    char* const data = static_cast<char*>(memory->data);
    const auto touch = [&](int64_t byte) {
      __atomic_fetch_or(static_cast<volatile char*>(data + byte), 0, __ATOMIC_RELAXED);
    };
    const int64_t head = memory->first_page() - data, tail = head + memory->pages() * kHugePage;
    if (const int64_t page = task - 2 * kEndTasks; page >= 0) {
      if (page < memory->pages()) touch(head + page * kHugePage);
      return;
    }
    const int64_t first = task < kEndTasks ? 0 : tail, size = task < kEndTasks ? head : memory->bytes - tail,
                  part = task % kEndTasks;
    for (int64_t byte = size * part / kEndTasks; byte < size * (part + 1) / kEndTasks; byte += kSmallPage)
      touch(first + byte);
  });
}

}  // namespace jax_deform::cpu
