#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "mpi/world.hpp"

namespace dpo {

/// A thread on each rank that tells rank 0 it is alive, and hears the same from it. It beats whatever the rank is
/// doing, so a slow disk or tokenizer is not taken for a frozen rank, and a wait inside MPI or NCCL hides nothing.
/// There is one in a process. It ends the job with exit code 1 and a message that names the rank.
/// Its limits follow from World::patience().
class Watchdog {
 public:
  /// Collective, as is the destructor, so it must outlive World::fail().
  explicit Watchdog(const World& world);
  ~Watchdog();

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
  /// The plan's estimate, which sets the pace until a step has been timed.
  static void expect_steps_of(double seconds);

  /// Marks work that takes seconds whatever the model, such as connecting the ranks. `what` is a literal. They nest.
  class Limited {
   public:
    explicit Limited(const char* what);
    ~Limited();
    Limited(const Limited&) = delete;
    Limited& operator=(const Limited&) = delete;

   private:
    const char* outer_what_;
    double outer_since_;
  };

  /// Marks reading, which may take any time. A rank that uses no processor for long is stuck there.
  class Reading {
   public:
    Reading();
    ~Reading();
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
  };

  /// While one exists, the watchdog's thread keeps calling `ask`, and ends the job once that names a fault.
  class Probe {
   public:
    explicit Probe(std::function<std::string()> ask);
    ~Probe();
    Probe(const Probe&) = delete;
    Probe& operator=(const Probe&) = delete;

   private:
    std::function<std::string()> ask_;
  };

  /// Call before each exchange. The rank that has begun the fewest is the one that the others wait for.
  static void count_exchange();

 private:
  class Patrol;
  std::unique_ptr<Patrol> patrol_;
  std::jthread thread_;
};

}  // namespace dpo
