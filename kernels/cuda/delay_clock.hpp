#pragma once

#include <deque>
#include <utility>

#include "kernels/cuda/check.hpp"
#include "kernels/device.hpp"
#include "kernels/handle.hpp"

namespace dpo::cuda {

/// Times stretches of a stream with events, which are read only later, so the host never waits for one.
class DelayClock {
 public:
  explicit DelayClock(cudaStream_t stream) : stream_(stream) {}

  void begin(Delay delay) {
    if (used_ == kMostSpans) add_up();
    if (used_ == spans_.size()) {
      check(cudaEventCreate(spans_.emplace_back().begin.out()), "making an event");
      check(cudaEventCreate(spans_.back().end.out()), "making an event");
    }
    spans_[used_].delay = delay;
    check(cudaEventRecord(spans_[used_].begin.get(), stream_), "record");
  }
  /// Runs in destructors, so a failure is left for take() to report.
  void end() { cudaEventRecord(spans_[used_++].end.get(), stream_); }
  Delays take() {
    add_up();
    return std::exchange(totals_, {});
  }

 private:
  static constexpr std::size_t kMostSpans = 16384;
  struct Span {
    Handle<cudaEvent_t, cudaEventDestroy> begin, end;
    Delay delay{};
  };

  void add_up() {
    for (std::size_t index = 0; index < used_; ++index) {
      const Span& span = spans_[index];
      float milliseconds = 0;
      check(cudaEventSynchronize(span.end.get()), "earlier work on the GPU");
      check(cudaEventElapsedTime(&milliseconds, span.begin.get(), span.end.get()), "reading an event");
      totals_[static_cast<int>(span.delay)] += milliseconds / 1000;
    }
    used_ = 0;
  }

  cudaStream_t stream_;
  std::deque<Span> spans_;
  std::size_t used_ = 0;
  Delays totals_{};
};

}  // namespace dpo::cuda
