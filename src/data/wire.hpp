#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>

/// Values as bytes, for the ranks of one job: they run the same program, so no format is fixed.
namespace dpo::wire {

template <typename T>
void put(std::string& bytes, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else {  // a string, or a vector of plain values
    put(bytes, value.size());
    bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type));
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
    value.resize(size);
    take_bytes(bytes, value.data(), size * sizeof(typename T::value_type));
  }
}

}  // namespace dpo::wire
