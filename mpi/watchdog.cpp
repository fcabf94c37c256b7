#include "mpi/watchdog.hpp"

#include <fmt/core.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>

#include "mpi/stop.hpp"

namespace dpo {
namespace {

using namespace std::chrono_literals;

constexpr double kNever = -1;

/// Seconds for which the watchdog's thread has run. It stands still while the job is suspended.
std::atomic<double> awake = 0;
std::atomic<double> timed_since = kNever;
std::atomic<double> longest_step = kNever;
std::atomic<std::int64_t> exchanges = 0;

/// A first step also builds kernels and connections, and has nothing to be compared with.
double allowance(double limit) { return longest_step == kNever ? 60 * limit : std::max(5 * limit, 30 * longest_step); }

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

struct Beat {
  std::int64_t exchanges = 0;
  double stuck_seconds = 0;
  bool is_last = false;
};

struct Peer {
  int rank = 0;
  Beat heard;
  double heard_at = 0;
  Beat sent;
  MPI_Request sending = MPI_REQUEST_NULL;
};

}  // namespace

class Watchdog::Patrol {
 public:
  Patrol(const World& world, const std::atomic<double>& limit)
      : world_(world), limit_(limit), hosts_(world.all_gather(host_name())) {
    MPI_Comm_dup(MPI_COMM_WORLD, &beats_);
    int threading = 0;
    MPI_Query_thread(&threading);
    has_mpi_ = world.min(threading) == MPI_THREAD_MULTIPLE;
    for (int rank = 0; has_mpi_ && rank < world.size(); ++rank) {
      if (world.leads() != (rank == 0)) peers_.push_back({rank});
    }
  }

  void run(const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any stopped;
    for (double before = seconds_running();;) {
      const bool is_leaving = stop.stop_requested();
      if (exchange_beats(is_leaving)) return;
      if (limit_ > 0) check_silence();
      if (limit_ > 0 && world_.leads()) check_progress();
      if (!is_leaving) check_signal();
      if (is_leaving) std::this_thread::sleep_for(1ms);
      stopped.wait_for(lock, stop, 250ms, [] { return false; });
      const double now = seconds_running();
      awake = awake + std::min(now - before, 0.5);
      before = now;
    }
  }

 private:
  [[nodiscard]] Beat own_beat(bool is_last) const {
    const double since = timed_since;
    const double spent = since == kNever ? 0 : awake - since;
    return {exchanges, spent > allowance(limit_) ? spent : 0, is_last};
  }

  /// True once the last beats have gone both ways, so that no message is left over.
  bool exchange_beats(bool is_leaving) {
    bool is_over = is_leaving;
    for (Peer& peer : peers_) {
      for (int arrived = 0; MPI_Iprobe(peer.rank, 0, beats_, &arrived, MPI_STATUS_IGNORE), arrived != 0;) {
        MPI_Recv(&peer.heard, sizeof(Beat), MPI_BYTE, peer.rank, 0, beats_, MPI_STATUS_IGNORE);
        peer.heard_at = awake;
      }
      int is_sent = 0;
      MPI_Test(&peer.sending, &is_sent, MPI_STATUS_IGNORE);
      is_over = is_over && is_sent != 0 && peer.sent.is_last && peer.heard.is_last;
      if (is_sent == 0 || peer.sent.is_last) continue;
      peer.sent = own_beat(is_leaving);
      MPI_Isend(&peer.sent, sizeof(Beat), MPI_BYTE, peer.rank, 0, beats_, &peer.sending);
    }
    return is_over;
  }

  void check_silence() const {
    // All ranks notice a frozen rank 0. The last speaks first, being the least likely to share its node.
    const int turn = world_.leads() ? 0 : std::min(world_.size() - 1 - world_.rank(), 8);
    for (const Peer& peer : peers_) {
      if (peer.heard.is_last || awake - peer.heard_at < limit_ + 2 * turn) continue;
      give_up(fmt::format("{} is frozen or lost: it has not answered for {:.0f} s", name(peer.rank),
                          awake - peer.heard_at));
    }
  }

  void check_progress() const {
    Beat behind = own_beat(false);
    double stuck_seconds = behind.stuck_seconds;
    int slowest = 0;
    bool are_level = true;
    for (const Peer& peer : peers_) {
      stuck_seconds = std::max(stuck_seconds, peer.heard.stuck_seconds);
      are_level = are_level && peer.heard.exchanges == behind.exchanges;
      if (peer.heard.exchanges >= behind.exchanges) continue;
      behind = peer.heard;
      slowest = peer.rank;
    }
    if (stuck_seconds == 0) return;
    give_up(fmt::format("a step has been stuck for {:.0f} s: {}", stuck_seconds,
                        are_level ? "every rank is at the same point, so a GPU or the network has hung"
                                  : "the others wait for " + name(slowest)));
  }

  /// For a download, or anything else that is long and reaches no World::together().
  void check_signal() {
    constexpr double kGraceSeconds = 5;
    const char* signal = urgent_signal();
    if (signal == nullptr) calm_at_ = awake;
    if (signal == nullptr || awake - calm_at_ < kGraceSeconds) return;
    end_job(fmt::format("stopped by {}. Run the same command again to go on.", signal), kStoppedExitCode);
  }

  [[nodiscard]] std::string name(int rank) const { return fmt::format("rank {} on {}", rank, hosts_[rank]); }

  void give_up(const std::string& cause) const {
    end_job(fmt::format("error: {}. Run the same command again to resume from the last checkpoint. If it was only "
                        "slow, raise watchdog_seconds.",
                        cause),
            1);
  }

  [[noreturn]] void end_job(const std::string& line, int exit_code) const {
    std::fputs((line + "\n").c_str(), stderr);
    if (has_mpi_ && world_.size() > 1) MPI_Abort(MPI_COMM_WORLD, exit_code);
    _exit(exit_code);
  }

  const World& world_;
  const std::atomic<double>& limit_;
  std::vector<std::string> hosts_;
  MPI_Comm beats_ = MPI_COMM_NULL;
  bool has_mpi_ = false;  ///< whether this thread may call it
  std::vector<Peer> peers_;
  double calm_at_ = 0;
};

Watchdog::Watchdog(const World& world)
    : patrol_(std::make_unique<Patrol>(world, limit_)),
      thread_([this](const std::stop_token& stop) { patrol_->run(stop); }) {}

Watchdog::~Watchdog() = default;

Watchdog::Timed::Timed(bool is_step) : is_step_(is_step) { timed_since = awake.load(); }

Watchdog::Timed::~Timed() {
  const double seconds = awake - timed_since.exchange(kNever);
  if (is_step_) longest_step = std::max(longest_step.load(), seconds);
}

void Watchdog::count_exchange() { ++exchanges; }

}  // namespace dpo
