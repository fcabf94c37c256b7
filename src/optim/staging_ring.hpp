#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <vector>

#include "src/optim/slice.hpp"

namespace dpo {

/// Slots on the device through which slices of the host's state pass: up on Stream::from_host, through a kernel on
/// Stream::update, and down on Stream::to_host.
class StagingRing {
 public:
  StagingRing(Backend& backend, const std::vector<AdamVectors>& slots) : backend_(backend) {
    for (const AdamVectors& room : slots) slots_.push_back({room, backend.make_event(), backend.make_event()});
  }

  /// `staged`, if given, is a copy of the slice's state that Stream::from_host has already made on the device.
  /// `on_stored` is called once the way down is queued.
  void update(const Slice& slice, const AdamVectors* staged, const SliceKernel& kernel,
              std::function<void()> on_stored) {
    Slot& slot = slots_[uses_++ % slots_.size()];
    Slice on_device = slice;
    on_device.stream = Stream::update;
    backend_.wait(Stream::from_host, slot.stored);
    on_device.adam = staged != nullptr ? *staged : fetch(slice.adam, slot);
    backend_.record(slot.ready, Stream::from_host);
    backend_.wait(Stream::update, slot.ready);
    kernel(backend_, on_device);
    backend_.record(slot.ready, Stream::update);
    // The way down is queued late, so that it does not hold up the gradients on its stream while the kernel waits.
    in_flight_.push_back({&slot, on_device.adam, slice.adam, std::move(on_stored)});
    if (in_flight_.size() > slots_.size() * 3 / 4) store_oldest();
  }

  /// Whether all the copies that it has queued are done, both ways.
  [[nodiscard]] bool is_idle() const {
    return std::ranges::all_of(slots_, [&](const Slot& slot) {
      return backend_.has_happened(slot.ready) && backend_.has_happened(slot.stored);
    });
  }

  /// Waits until all is back on the host.
  void drain() {
    while (!in_flight_.empty()) store_oldest();
    for (const Slot& slot : slots_) backend_.synchronize(slot.stored);
  }

 private:
  struct Slot {
    AdamVectors room;
    Event ready;   ///< first for the kernel, then for the way down
    Event stored;  ///< the room is free again
  };
  struct InFlight {
    Slot* slot;
    AdamVectors on_device, on_host;
    std::function<void()> on_stored;
  };

  AdamVectors fetch(const AdamVectors& on_host, const Slot& slot) {
    AdamVectors on_device;
    for (std::size_t i = 0; i < on_host.size(); ++i) {
      on_device[i] = slot.room[i].top(on_host[i].rows);
      backend_.copy(on_device[i], on_host[i], Stream::from_host);
    }
    return on_device;
  }

  void store_oldest() {
    const InFlight& oldest = in_flight_.front();
    backend_.wait(Stream::to_host, oldest.slot->ready);
    for (std::size_t i = 0; i < oldest.on_host.size(); ++i) {
      backend_.copy(oldest.on_host[i], oldest.on_device[i], Stream::to_host);
    }
    backend_.record(oldest.slot->stored, Stream::to_host);
    oldest.on_stored();
    in_flight_.pop_front();
  }

  Backend& backend_;
  std::vector<Slot> slots_;
  std::deque<InFlight> in_flight_;
  std::size_t uses_ = 0;
};

}  // namespace dpo
