#include "src/export/export.hpp"

#include "kernels/errors.hpp"
#include "src/cli/commands.hpp"
#include "src/train/machine.hpp"
#include "src/train/setup.hpp"

namespace dpo::cli {

void export_run(const Call& call) {
  if (call.world.size() > 1) throw InputError("export: runs on one process. Start it without mpirun or srun.");
  Options flags = call.invocation.options;
  flags.device = "cpu";
  const auto open_base = [&](const Options& options, const std::filesystem::path& adapter) {
    Setup setup(call.world, options, true);
    Job job = setup.job(Hardware(), false);
    if (!adapter.empty()) job.policy.attach(read_adapter(adapter, job.policy.architecture));
    const WeightSource weights = setup.open(job).policy.base;
    return Base{job.policy, weights};
  };
  Machine machine(call.world, flags);
  const ExportFlags asked{flags, flags.model_name_or_path, flags.model_revision, flags.cache_dir, flags.export_dtype};
  dpo::export_run(machine.start(), call.invocation.runs.front(), asked, open_base, call.speaker());
}

}  // namespace dpo::cli
