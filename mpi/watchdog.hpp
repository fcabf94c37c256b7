#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "mpi/world.hpp"

namespace dpo {

/// A thread on each rank that tells rank 0 it is alive, and hears the same from it. It beats whatever the rank is
/// doing, so a slow disk or tokenizer is not taken for a frozen rank, and a wait inside MPI or NCCL hides nothing.
/// There is one in a process. It ends the job with exit code 1 and a message that names the rank.
class Watchdog {
 public:
  /// Collective, as is the destructor, so it must outlive World::fail().
  explicit Watchdog(const World& world);
  ~Watchdog();

  /// The seconds of silence that make a rank frozen. 0, which it starts with, is never.
  void set_limit(double seconds) { limit_ = seconds; }

  /// Marks computing that reads no file, such as a step. One that takes far longer than any step before it is stuck,
  /// though all processes live.
  class Timed {
   public:
    /// Only steps set the pace, since an evaluation's batch may be far smaller.
    explicit Timed(bool is_step = false);
    ~Timed();
    Timed(const Timed&) = delete;
    Timed& operator=(const Timed&) = delete;

   private:
    bool is_step_;
  };

  /// Call before each exchange of a step. The rank that has begun the fewest is the one that the others wait for.
  static void count_exchange();

 private:
  class Patrol;
  std::atomic<double> limit_ = 0;
  std::unique_ptr<Patrol> patrol_;
  std::jthread thread_;
};

}  // namespace dpo
