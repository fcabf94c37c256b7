#include <fmt/core.h>

#include "kernels/errors.hpp"
#include "src/cli/commands.hpp"
#include "src/plan/explanation.hpp"
#include "src/train/prepared_run.hpp"

namespace dpo::cli {

void reference(const Call& call) {
  Options options = call.invocation.options;
  if (!uses_reference(options) || options.sync_ref_model) {
    throw InputError(
        "reference: this run has no fixed reference, since its loss needs none or sync_ref_model is set. "
        "There is nothing to cache: start the training.");
  }
  options.max_steps = -1;  // all pairs, for whichever runs will share them
  options.num_train_epochs = 1;
  PreparedRun run(call.world, options, PreparedRun::Use::score_reference, call.speaker());
  const RankContext& context = run.context();  // first, since it tells what NCCL leaves of the card
  const RunSpec& spec = run.spec();
  const Job alone = spec.job.reference_alone();
  const Plan plan = make_plan(alone, spec.workload, spec.hardware, options);
  if (!plan.fits()) {
    throw InputError(
        explain_refusal(plan, alone, spec.workload, spec.hardware, options, options, options, options.eval_samples));
  }
  ReferencePass(call.world, spec, call.speaker(), ReferencePass::Keeping::required).complete_alone(context, plan.main);
  const std::size_t pairs = spec.training.size() + spec.evaluation.size();
  call.say(fmt::format("the reference has scored {} {}s; a run uses them under precompute_ref_log_probs: true", pairs,
                       example_noun(options)));
  if (options.json) call.print(fmt::format(R"({{"pairs":{}}})", pairs));
}

}  // namespace dpo::cli
