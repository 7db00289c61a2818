// Threads that spin between the calls of one step, and sleep between replies.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "fetcher.h"

namespace localmla {

inline void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lets a task wait for earlier ones of the same run, which are all under way by then.
class alignas(64) Countdown {
 public:
  void add() { ++left_; }
  void wait() const;

  template <class Work>
  void count(const Work& work) {
    struct Done {  // also if the work throws
      std::atomic<int>& left;
      ~Done() { --left; }
    } done{left_};
    work();
  }

 private:
  std::atomic<int> left_{0};
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(fetchers_.size()); }
  // This thread's number: from 1 for a worker, and 0 for a caller.
  static int this_thread();
  // Each worker has a fetcher, which it advances whenever it is idle.
  Fetcher& fetcher(int thread) { return fetchers_[thread]; }

  // Starts `task(0)` to `task(count - 1)` in order, on all threads, the caller's included. It waits
  // for the tasks and not for the threads, so one that the system has put aside delays nobody.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0);
    auto call = [](const void* task, int index) { (*static_cast<const Task*>(task))(index); };
    dispatch(count, call, &task);
  }

  // Runs a task that nobody has started, if there is one. Any thread may help out so.
  bool run_one();

 private:
  using Call = void (*)(const void*, int);

  void dispatch(int count, Call call, const void* task);
  void work(int thread);
  void close();

  // A worker reads these only after claiming a task. They cannot change until that is finished.
  Call call_ = nullptr;
  const void* task_ = nullptr;
  int count_ = 0;

  alignas(64) std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> closing_{false};
  std::exception_ptr failure_;
  std::mutex mutex_, one_caller_;
  std::condition_variable wake_;
  std::vector<Fetcher> fetchers_;
  std::vector<std::thread> workers_;
};

}  // namespace localmla
