#include "kernels/errors.hpp"
#include "src/cli/commands.hpp"
#include "src/data/dataset.hpp"
#include "src/train/end_token.hpp"
#include "src/train/setup.hpp"

namespace dpo::cli {
namespace {

/// None if that cannot be made: a tokenizer is all that `inspect` needs of a model.
std::optional<Job> job_of(const World& world, Options options) {
  options.fp8 = "false";  // which the CPU would refuse
  try {
    return Setup(world, options, false).job({}, true);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

void inspect(const Call& call) {
  const Options& options = call.invocation.options;
  const PairSource source(options, Setup(call.world, options, false).tokenizer_folder(), 0);
  const std::optional<std::int32_t> end_token = source.inspect(call.world, options, options.json, stdout);
  if (!uses_lora(options)) return;
  if (const auto job = job_of(call.world, options))
    warn_of_end_token(*job, source.tokenizer(), end_token, call.speaker());
}

}  // namespace dpo::cli
