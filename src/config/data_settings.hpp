#pragma once

#include <cstdint>
#include <string>

#include "src/config/parts/commands.hpp"
#include "src/config/parts/data.hpp"
#include "src/config/parts/objective.hpp"

namespace dpo {

struct Options;

/// What decides how rows become examples.
struct DataSettings : DataOptions, ObjectiveOptions, BenchOptions {
  /// Implicit, as the conversion to a single part is.
  DataSettings(const Options& options);

  std::string cache_dir;
  std::int64_t per_device_train_batch_size;  ///< the rows among which KTO exchanges answers
  bool has_evaluation_set;
};

}  // namespace dpo
