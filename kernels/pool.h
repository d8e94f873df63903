#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace quantui {

// Threads that share out a range of work, for one caller at a time.
//
// Work is claimed, never assigned, and the caller waits for the work rather than for the threads. So a thread that is
// asleep or has no core holds nothing up. Workers stay awake briefly for the next range, and then sleep.
class Pool {
 public:
  // OpenMP's `GOMP_parallel`. Between torch's operations its threads spin, so a pool that works there borrows them
  // instead of competing with them.
  using Team = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  Pool(int threads, Team team);
  ~Pool() { stop(); }

  int threads() const { return threads_; }

  // Calls `body(begin, end)` on pieces of [0, count) that begin at multiples of `grain`. The body must not throw.
  template <class Body>
  void run(int count, int grain, const Body& body) {
    if (count <= grain || threads_ == 1) return body(0, count);
    share(
        {&body, [](const void* of, int begin, int end) { (*static_cast<const Body*>(of))(begin, end); }, count, grain});
  }

 private:
  struct Job {
    const void* body;
    void (*call)(const void* body, int begin, int end);
    int count, grain;
  };

  void share(const Job& job);
  void drain();
  void serve();
  void stop();

  const int threads_;
  const Team team_;
  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> unclaimed_{0};  // Both in grains.
  std::atomic<int> unfinished_{0};
  Job job_{};  // Read only while holding a claim, which keeps the caller from replacing it.
};

}  // namespace quantui
