#pragma once

#include <utility>

namespace dpo {

/// Owns a C library's handle, and gives it to `Destroy` unless it is still `Empty`.
template <typename T, auto Destroy, T Empty = T{}>
class Handle {
 public:
  Handle() = default;
  explicit Handle(T value) : value_(value) {}
  Handle(Handle&& other) noexcept : value_(std::exchange(other.value_, Empty)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(value_, other.value_);
    return *this;
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (value_ != Empty) Destroy(value_);
  }

  [[nodiscard]] T get() const { return value_; }
  /// For the function that creates the handle through a pointer.
  T* out() { return &value_; }

 private:
  T value_ = Empty;
};

}  // namespace dpo
