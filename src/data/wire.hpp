#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>

/// Values as bytes, for one build of the program to read back: no format is fixed.
namespace dpo::wire {

template <typename T>
void put(std::string& bytes, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (requires { value.second; }) {
    put(bytes, value.first);
    put(bytes, value.second);
  } else if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
    put(bytes, value.size());
    bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type));
  } else {
    put(bytes, value.size());
    for (const auto& item : value) put(bytes, item);
  }
}

inline void take_bytes(std::string_view& bytes, void* to, std::size_t count) {
  std::copy_n(bytes.data(), count, static_cast<char*>(to));
  bytes.remove_prefix(count);
}

template <typename T>
void take(std::string_view& bytes, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    take_bytes(bytes, &value, sizeof value);
  } else {
    std::size_t size = 0;
    take(bytes, size);
    if constexpr (requires { typename T::key_type; }) {
      for (typename T::key_type key; size-- > 0;) {
        take(bytes, key);
        take(bytes, value[key]);
      }
    } else if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      value.resize(size);
      take_bytes(bytes, value.data(), size * sizeof(typename T::value_type));
    } else {
      value.resize(size);
      for (auto& item : value) take(bytes, item);
    }
  }
}

}  // namespace dpo::wire
