#include "mpi/watchdog.hpp"

#include <fmt/core.h>
#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <ctime>
#include <mutex>
#include <string_view>
#include <vector>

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
std::atomic<double> expected_step = 0;
std::atomic<const char*> limited_what = nullptr;
std::atomic<double> limited_since = kNever;
std::atomic<int> readings = 0;

std::mutex probes_mutex;
std::vector<const std::function<std::string()>*> probes;

/// A first step also builds kernels, and has only an estimate to be compared with.
double step_allowance(double patience) {
  return longest_step == kNever ? std::max(10 * patience, 30 * expected_step)
                                : std::max(5 * patience, 30 * longest_step);
}

/// The processor time of all threads but the calling one.
double seconds_of_other_threads() {
  const auto seconds_on = [](clockid_t clock) {
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  return seconds_on(CLOCK_PROCESS_CPUTIME_ID) - seconds_on(CLOCK_THREAD_CPUTIME_ID);
}

std::string probed_fault() {
  const std::lock_guard lock(probes_mutex);
  for (const auto* ask : probes) {
    if (std::string fault = (*ask)(); !fault.empty()) return fault;
  }
  return "";
}

struct Beat {
  std::int64_t exchanges = 0;
  double idle_seconds = 0;  ///< while reading
  double stuck_seconds = 0;
  std::array<char, 48> stuck_in{};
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
  explicit Patrol(const World& world) : world_(world), limit_(world.patience()) {
    const Deadline deadline = world.deadline_for_all_ranks("start");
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
      note_work();
      if (exchange_beats(is_leaving)) return;
      if (limit_ > 0) check_silence();
      if (limit_ > 0 && world_.leads()) check_progress();
      if (limit_ > 0 && is_leaving) check_stragglers();
      check_probes();
      if (!is_leaving) check_signal();
      if (!is_leaving) working_at_ = awake;
      if (is_leaving) std::this_thread::sleep_for(1ms);
      stopped.wait_for(lock, stop, 250ms, [] { return false; });
      const double now = seconds_running();
      awake = awake + std::min(now - before, 0.5);
      before = now;
    }
  }

 private:
  void note_work() {
    constexpr double kLeastShare = 1e-3;  // of a core: more than libraries' idle threads, less than a slow disk
    const double used = seconds_of_other_threads();
    if (readings > 0 && used - used_by_then_ <= kLeastShare * (awake - busy_at_)) return;
    busy_at_ = awake;
    used_by_then_ = used;
  }

  [[nodiscard]] Beat own_beat(bool is_last) const {
    Beat beat{.exchanges = exchanges, .idle_seconds = awake - busy_at_, .is_last = is_last};
    const auto note = [&](const char* what, double since, double allowance) {
      if (what == nullptr || since == kNever || awake - since <= allowance) return;
      beat.stuck_seconds = awake - since;
      std::string_view(what).copy(beat.stuck_in.data(), beat.stuck_in.size() - 1);
    };
    note("a step", timed_since, step_allowance(limit_));
    if (beat.stuck_seconds == 0) note(limited_what, limited_since, world_.long_patience());
    return beat;
  }

  /// True once the last beats have gone both ways, so that no message is left over.
  bool exchange_beats(bool is_leaving) {
    bool is_over = is_leaving;
    // Rank 0 goes last, so that all stay under watch while it waits for one.
    const bool is_last =
        is_leaving &&
        (!world_.leads() || std::ranges::all_of(peers_, [](const Peer& peer) { return peer.heard.is_last; }));
    for (Peer& peer : peers_) {
      for (int arrived = 0; MPI_Iprobe(peer.rank, 0, beats_, &arrived, MPI_STATUS_IGNORE), arrived != 0;) {
        MPI_Recv(&peer.heard, sizeof(Beat), MPI_BYTE, peer.rank, 0, beats_, MPI_STATUS_IGNORE);
        peer.heard_at = awake;
      }
      int is_sent = 0;
      MPI_Test(&peer.sending, &is_sent, MPI_STATUS_IGNORE);
      is_over = is_over && is_sent != 0 && peer.sent.is_last && peer.heard.is_last;
      if (is_sent == 0 || peer.sent.is_last) continue;
      peer.sent = own_beat(is_last);
      MPI_Isend(&peer.sent, sizeof(Beat), MPI_BYTE, peer.rank, 0, beats_, &peer.sending);
    }
    return is_over;
  }

  void check_silence() const {
    // All ranks notice a frozen rank 0. The last speaks first, being the least likely to share its node.
    const int turn = world_.leads() ? 0 : std::min(world_.size() - 1 - world_.rank(), 8);
    for (const Peer& peer : peers_) {
      if (peer.heard.is_last || awake - peer.heard_at < limit_ + 2 * turn) continue;
      if (is_host_silent(peer.rank)) hurry_launcher();
      give_up(fmt::format(
          "{} is frozen or lost: it has not answered for {:.0f} s{}", name(peer.rank), awake - peer.heard_at,
          is_host_silent(peer.rank)
              ? fmt::format(". Nothing comes from {}, so that host may be down, or its network link cut",
                            world_.host_of(peer.rank))
              : ""));
    }
  }

  [[nodiscard]] bool is_host_silent(int rank) const {
    const std::span<const int> nodes = world_.node_leaders();
    return nodes[rank] != nodes[world_.rank()] && std::ranges::none_of(peers_, [&](const Peer& peer) {
             return nodes[peer.rank] == nodes[rank] && awake - peer.heard_at < limit_ / 2;
           });
  }

  void check_progress() const {
    Beat behind = own_beat(false);
    Beat stuck = behind;
    int slowest = 0;
    bool are_level = true;
    for (const Peer& peer : peers_) {
      if (peer.heard.stuck_seconds > stuck.stuck_seconds) stuck = peer.heard;
      are_level = are_level && peer.heard.exchanges == behind.exchanges;
      if (peer.heard.exchanges >= behind.exchanges) continue;
      behind = peer.heard;
      slowest = peer.rank;
    }
    if (behind.idle_seconds > 10 * limit_) {  // a rank that is ahead may sleep while it waits
      give_up(fmt::format("{} has read nothing for {:.0f} s, so a file system may have hung", name(slowest),
                          behind.idle_seconds));
    }
    if (stuck.stuck_seconds == 0) return;
    give_up(fmt::format("{} has been stuck for {:.0f} s: {}", stuck.stuck_in.data(), stuck.stuck_seconds,
                        are_level ? "every rank is at the same point, so a GPU or the network has hung"
                                  : "the others wait for " + name(slowest)));
  }

  /// This rank has ended its command, and another lives and does not.
  void check_stragglers() const {
    const double waited = awake - working_at_;
    if (waited < (world_.leads() ? 1 : 2) * world_.long_patience()) return;
    const auto late = std::ranges::find_if(peers_, [](const Peer& peer) { return !peer.heard.is_last; });
    if (late == peers_.end()) return;
    give_up(fmt::format("shutting down has been stuck for {:.0f} s: the others wait for {}", waited, name(late->rank)));
  }

  void check_probes() {
    // A rank that fails closes its connections first, and its own message, 3 s later, is the better one.
    constexpr double kGraceSeconds = 5;
    const std::string fault = probed_fault();
    if (fault.empty()) sound_at_ = awake;
    if (awake - sound_at_ < kGraceSeconds) return;
    if (world_.nodes() > 1) hurry_launcher();
    end_job(fmt::format("error: {}: {}. Run the same command again to resume from the last checkpoint.",
                        name(world_.rank()), fault),
            1);
  }

  /// For a download, or anything else that is long and reaches no World::together().
  void check_signal() {
    constexpr double kGraceSeconds = 5;
    const char* signal = urgent_signal();
    if (signal == nullptr) calm_at_ = awake;
    if (signal == nullptr || awake - calm_at_ < kGraceSeconds) return;
    end_job(fmt::format("stopped by {}. Run the same command again to go on.", signal), kStoppedExitCode);
  }

  [[nodiscard]] std::string name(int rank) const { return fmt::format("rank {} on {}", rank, world_.host_of(rank)); }

  void give_up(const std::string& cause) const {
    end_job(fmt::format("error: {}. Run the same command again to resume from the last checkpoint. If it was only "
                        "slow, raise watchdog_seconds.",
                        cause),
            1);
  }

  [[noreturn]] void end_job(const std::string& line, int exit_code) const {
    std::fputs((line + "\n").c_str(), stderr);
    const Deadline deadline = world_.deadline_for_all_ranks("end");
    if (has_mpi_ && world_.size() > 1) MPI_Abort(MPI_COMM_WORLD, exit_code);
    _exit(exit_code);
  }

  const World& world_;
  double limit_;
  MPI_Comm beats_ = MPI_COMM_NULL;
  bool has_mpi_ = false;  ///< whether this thread may call it
  std::vector<Peer> peers_;
  double calm_at_ = 0;
  double sound_at_ = 0;
  double working_at_ = 0;
  double busy_at_ = 0;
  double used_by_then_ = 0;
};

Watchdog::Watchdog(const World& world)
    : patrol_(std::make_unique<Patrol>(world)), thread_([this](const std::stop_token& stop) { patrol_->run(stop); }) {}

// The last beats are an exchange too, so a rank that is stuck on its way here counts as behind.
Watchdog::~Watchdog() { count_exchange(); }

Watchdog::Timed::Timed(bool is_step) : is_step_(is_step) { timed_since = awake.load(); }

Watchdog::Timed::~Timed() {
  const double seconds = awake - timed_since.exchange(kNever);
  if (is_step_) longest_step = std::max(longest_step.load(), seconds);
}

void Watchdog::expect_steps_of(double seconds) { expected_step = seconds; }

Watchdog::Limited::Limited(const char* what)
    : outer_what_(limited_what.exchange(what)), outer_since_(limited_since.exchange(awake)) {}

Watchdog::Limited::~Limited() {
  limited_what = outer_what_;
  limited_since = outer_since_;
}

Watchdog::Reading::Reading() { ++readings; }

Watchdog::Reading::~Reading() { --readings; }

Watchdog::Probe::Probe(std::function<std::string()> ask) : ask_(std::move(ask)) {
  const std::lock_guard lock(probes_mutex);
  probes.push_back(&ask_);
}

Watchdog::Probe::~Probe() {
  const std::lock_guard lock(probes_mutex);
  std::erase(probes, &ask_);
}

void Watchdog::count_exchange() { ++exchanges; }

}  // namespace dpo
