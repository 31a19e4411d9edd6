// What every library shares: its entry point, its threads and its scratch memory.
#pragma once

#include <atomic>
#include <cstdlib>
#include <new>
#include <vector>

#include "tensor.h"

namespace accel {

// Uninitialised, and aligned to a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kLine))) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kLine); }

  T* data() const { return data_; }
  T& operator[](Index i) const { return data_[i]; }

 private:
  static constexpr std::align_val_t kLine{64};
  T* data_;
};

// Python passes GOMP_parallel from the OpenMP library that torch has loaded. So the kernels run on
// torch's own threads, and need no OpenMP from the compiler.
struct Threads {
  void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  int team;     // Always torch's number: libgomp would end the threads left out of a smaller team.
  Index count;  // How many of the team do any work.

  // No more threads than `products` multiply-adds can keep busy for longer than a wake-up takes.
  Threads worth(double products) const {
    return {parallel, team, Index(std::clamp(products / (1 << 20), 1.0, double(count)))};
  }

  // Each thread makes one `Worker(call)`, and calls it with task numbers until none is left.
  template <class Worker, class Call>
  void run(Index tasks, const Call& call) const {
    struct Shared {
      const Call& call;
      Index tasks;
      std::atomic<Index> seats, next{0};
      std::atomic<bool> is_out_of_memory{false};
    } shared{call, tasks, std::min(count, tasks)};
    const auto body = [](void* argument) {
      Shared& shared = *static_cast<Shared*>(argument);
      if (shared.seats-- <= 0) return;
      try {
        Worker worker(shared.call);
        for (Index task; (task = shared.next++) < shared.tasks;) worker(task);
      } catch (const std::bad_alloc&) {  // An exception must not cross OpenMP's frames.
        shared.is_out_of_memory = true;
      }
    };
    if (shared.seats > 1) {
      parallel(body, &shared, team, 0);
    } else {
      body(&shared);
    }
    if (shared.is_out_of_memory) throw std::bad_alloc();
  }
};

// A `Call` starts with its tensors. `layout` is the call without addresses, and `addresses` has one
// for each tensor that is present. Returns false if memory ran out.
template <class Call>
bool enter(void (*kernel)(const Call&, Threads), const void* layout, const char* addresses,
           Threads threads) {
  Call call = load<Call>(layout);
  for (Index i = 0; i < Call::kTensors; i++) {
    char* place = reinterpret_cast<char*>(&call) + i * sizeof(Tensor);
    Tensor tensor = load<Tensor>(place);
    if (!tensor) continue;
    tensor.data = load<char*>(addresses);
    addresses += sizeof(char*);
    store(place, tensor);
  }
  try {
    kernel(call, threads);
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

}  // namespace accel

#define ACCEL_EXPORT(kernel)                                                                  \
  extern "C" __attribute__((visibility("default"))) bool accel_run(                           \
      const void* layout, const char* addresses, decltype(accel::Threads::parallel) parallel, \
      int threads) {                                                                          \
    return accel::enter(kernel, layout, addresses, {parallel, threads, threads});             \
  }
