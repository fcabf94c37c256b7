#pragma once

#include <array>
#include <cstddef>
#include <ctime>
#include <map>
#include <memory>
#include <memory_resource>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "io/chat/limits.hpp"

namespace dpo::jinja {

/// The memory, the allowance of work and the clock of one rendering. Nothing is freed or destroyed before the end, so
/// values are plain pointers and threads share no reference counts. What is made here may own only memory from here.
class Workspace final : public std::pmr::memory_resource {
 public:
  /// Counts one level of recursion, and one step, for as long as it lives.
  class Level {
   public:
    explicit Level(Workspace& space) : space_(space) {
      space.spend(1);
      if (++space.depth_ > limits::kDepth) refuse_depth();
    }
    ~Level() { --space_.depth_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    Workspace& space_;
  };

  explicit Workspace(std::time_t now) : now_(now) {}

  [[nodiscard]] std::time_t now() const { return now_; }

  void spend(size_t steps) {
    steps_ += steps;
    if (steps_ > limits::kSteps) refuse_work();
  }
  void spend_on(std::string_view text) { spend(1 + text.size() / limits::kBytesInStep); }

  /// `text += more`, within the limits.
  void append(std::string& text, std::string_view more);
  void append_repeated(std::string& text, std::string_view more, int64_t times);

  std::string_view keep(std::string_view text);

  template <class T, class... Parts>
  T* make(Parts&&... parts) {
    return new (allocate(sizeof(T), alignof(T))) T{std::forward<Parts>(parts)...};
  }

  template <class T>
  std::span<T> make_array(size_t count) {
    T* first = static_cast<T*>(allocate(count * sizeof(T), alignof(T)));
    std::uninitialized_value_construct_n(first, count);
    return {first, count};
  }

  std::string_view join(std::string_view left, std::string_view right);

  template <class T>
  std::span<const T> join(std::span<const T> left, std::span<const T> right) {
    return {static_cast<const T*>(join_bytes(std::as_bytes(left), std::as_bytes(right))), left.size() + right.size()};
  }

 private:
  [[noreturn]] static void refuse_depth();
  [[noreturn]] static void refuse_work();

  const void* join_bytes(std::span<const std::byte> left, std::span<const std::byte> right);

  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* /*block*/, size_t /*bytes*/, size_t /*alignment*/) override {}
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::array<std::byte, 16384> first_block_{};
  std::pmr::monotonic_buffer_resource arena_{first_block_.data(), first_block_.size()};
  /// The free room after each long joined value, by the value's end.
  std::pmr::map<const std::byte*, std::span<std::byte>> room_after_{this};
  std::time_t now_;
  size_t bytes_ = 0;
  size_t steps_ = 0;
  int depth_ = 0;
};

}  // namespace dpo::jinja
