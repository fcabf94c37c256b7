#pragma once

#include <stdexcept>

namespace dpo {

/// Input that is refused (exit 2). The message gives the place, the cause and the remedy:
/// "run.yaml:14: unknown option 'lora_rnak'. Did you mean 'lora_r'?". Any other exception is a fault (exit 1).
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace dpo
