#pragma once

#include <functional>
#include <string>

#include "kernels/errors.hpp"

namespace dpo::test {

/// The message of the InputError that `action` throws, or "" if it throws none.
inline std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

}  // namespace dpo::test
