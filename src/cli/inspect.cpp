#include "src/cli/commands.hpp"
#include "src/data/dataset.hpp"
#include "src/train/setup.hpp"

namespace dpo::cli {

void inspect(const Call& call) {
  const Options& options = call.invocation.options;
  PairSource(options, Setup(call.world, options, false).tokenizer_folder(), 0)
      .inspect(call.world, options, options.json, stdout);
}

}  // namespace dpo::cli
