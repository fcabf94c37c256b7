#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "kernels/tensor.hpp"

namespace dpo {

/// The kinds are distinct on the CPU too, so that tests without a GPU run every copy.
enum class Memory : std::uint8_t { device, pinned, host };
constexpr int kMemoryKinds = 3;

enum class Stream : std::uint8_t {
  compute,
  inbound,    ///< weights: uploads and gathers
  outbound,   ///< gradients: reductions and downloads
  offload,    ///< activations, to the host and back
  to_host,    ///< the host optimizer's input
  from_host,  ///< and its output
  update      ///< the share of its work that the device takes
};
constexpr int kStreams = 7;

/// A point in a stream. One that was never recorded has been passed.
struct Event {
  int index = -1;
};

/// Why the compute stream is not running the model.
enum class Delay : std::uint8_t { collectives, copies, optimizer, data };
constexpr int kDelays = 4;
using Delays = std::array<double, kDelays>;  ///< seconds

/// Memory and order. On the CPU every call has finished when it returns.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// Zeroed.
  virtual std::shared_ptr<std::byte> allocate(Memory memory, std::int64_t bytes) = 0;
  /// Between any kinds of memory. Both tensors are contiguous, and `to` is at least as large.
  virtual void copy(const Tensor& to, const Tensor& from, Stream stream) = 0;
  /// Device memory only. Leaves the gaps between rows alone.
  virtual void zero(const Tensor& tensor, Stream stream) = 0;

  virtual Event make_event() = 0;
  virtual void record(Event event, Stream stream) = 0;
  /// Later work on `stream` starts after the event.
  virtual void wait(Stream stream, Event event) = 0;
  [[nodiscard]] virtual bool has_happened(Event event) = 0;
  /// These block the calling thread.
  virtual void synchronize(Event event) = 0;
  virtual void synchronize(Stream stream) = 0;
  /// Call on a new thread before it makes any other call.
  virtual void adopt_thread() = 0;
  /// The stream's handle, for NCCL.
  virtual void* native(Stream stream) = 0;
  /// What the driver has handed out on the card, to all processes. 0 on the CPU.
  virtual std::int64_t bytes_in_use() = 0;
  /// Names the work that follows, for a profiler. Ranges nest.
  virtual void push_range(const char* name) = 0;
  virtual void pop_range() = 0;
  /// The time that the compute stream takes from one call to the other counts as `delay`. They do not nest.
  virtual void begin_delay(Delay delay) = 0;
  virtual void end_delay() = 0;
  /// What has been counted since the last call. Waits for the compute stream to get there.
  virtual Delays take_delays() = 0;
};

class Delayed {
 public:
  Delayed(Device& device, Delay delay) : device_(device) { device_.begin_delay(delay); }
  Delayed(const Delayed&) = delete;
  Delayed& operator=(const Delayed&) = delete;
  ~Delayed() { device_.end_delay(); }

 private:
  Device& device_;
};

class ProfilerRange {
 public:
  ProfilerRange(Device& device, const char* name) : device_(device) { device_.push_range(name); }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { device_.pop_range(); }

 private:
  Device& device_;
};

}  // namespace dpo
