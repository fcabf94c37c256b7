#include "src/cluster/examination.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "kernels/errors.hpp"
#include "kernels/host_memory.hpp"
#include "mpi/cores.hpp"
#include "src/checkpoint/checkpoints.hpp"
#include "src/plan/explanation.hpp"

namespace dpo {

namespace fs = std::filesystem;

void check_build(const World& world, std::string_view build, DoctorReport& report) {
  report.show(build);
  report.fields["build"] = build;
  const std::vector<std::string> builds = world.all_gather(build);
  const auto other = std::ranges::find_if(builds, [&](const std::string& one) { return one != builds.front(); });
  if (other == builds.end()) return;
  report.problems.push_back(
      fmt::format("rank {} runs another build than rank 0. Start one file on all nodes, by its full path.",
                  other - builds.begin()));
}

void check_ranks(const World& world, const Machine& machine, const LayoutOptions& options, DoctorReport& report) {
  const Hardware& hardware = machine.hardware();
  std::string gpu = "device: cpu";
  const std::vector<Gpu> gpus = options.device == "cpu" ? std::vector<Gpu>() : visible_gpus(gpu);
  bool is_far = false;
  if (hardware.is_gpu) {
    const Gpu& mine = gpus[machine.gpu_index()];
    gpu = fmt::format("GPU {} of {}: {}, {}, planned as {}", machine.gpu_index(), gpus.size(), mine.name,
                      in_units(mine.bytes), hardware.card->key);
    is_far = mine.numa_node >= 0 && granted_cores_on(mine.numa_node).empty();
  } else {
    gpu = fmt::format("no GPU ({})", gpu);
  }
  const Json own = {{"host", world.host_of(world.rank())},
                    {"cores", as_ranges(granted_cores())},
                    {"threads", world.threads()},
                    {"host_bytes", granted_host_bytes()},
                    {"gpu", gpu}};
  report.show(fmt::format("\nranks: {}, nodes: {}", world.size(), world.nodes()));
  report.fields["nodes"] = world.nodes();
  for (const std::string& text : world.all_gather(as_text(own))) {
    const Json rank = Json::parse(text);
    report.show(fmt::format("rank {}: host {}, cores {} (its share: {}), {} for the node, {}",
                            report.fields["ranks"].size(), rank["host"].get<std::string>(),
                            rank["cores"].get<std::string>(), rank["threads"].get<int>(),
                            in_units(rank["host_bytes"].get<std::int64_t>()), rank["gpu"].get<std::string>()));
    report.fields["ranks"].push_back(rank);
  }

  std::vector<std::string>& warnings = report.warnings;
  const std::int64_t spare_cores = world.max(std::thread::hardware_concurrency() / world.ranks_in_node());
  if (hardware.threads == 1 && spare_cores > 1) {
    warnings.emplace_back(
        "a rank has one core, on a node that has more. Add --bind-to none to mpirun, or --cpus-per-task to srun.");
  }
  if (world.max(std::ssize(gpus) - world.ranks_in_node()) > 0)
    warnings.emplace_back("a node has more GPUs than ranks, so some stay idle. Start one rank for each GPU.");
  if (machine.hidden_gpus()) warnings.push_back(*machine.hidden_gpus());
  if (world.max(is_far ? 1 : 0) > 0) {
    warnings.emplace_back(
        "a rank has no core beside its GPU, which slows offload. Add --gres-flags=enforce-binding to sbatch, or "
        "--bind-to none to mpirun.");
  }
  if (!hardware.has_equal_nodes) {
    warnings.emplace_back(
        "the nodes have unequal numbers of ranks, so frozen weights must cross the network. Use srun "
        "--ntasks-per-node, or mpirun --map-by ppr:N:node.");
  }
}

std::optional<fs::path> check_folder(const World& world, const std::string& output_dir, DoctorReport& report) {
  fs::path folder = "." / fs::path(output_dir);  // a relative path starts at each rank's own directory
  std::error_code absent;
  while (!fs::exists(folder, absent) && folder.has_parent_path())
    folder = folder.parent_path();  // a run makes the rest
  std::string chosen = folder;
  world.broadcast(chosen);
  report.fields["output_dir"] = {{"path", output_dir}, {"usable", false}};
  try {
    world.together([&] {
      if (access((chosen + "/.").c_str(), W_OK | X_OK) == 0) return;
      throw InputError(fmt::format("output_dir: rank {} cannot write in {} ({}). Choose another folder.", world.rank(),
                                   fs::absolute(chosen).lexically_normal().string(), std::strerror(errno)));
    });
    require_shared_folder(world, chosen);
  } catch (const InputError& error) {
    report.problems.emplace_back(error.what());
    return std::nullopt;
  }
  const auto free_bytes = static_cast<std::int64_t>(fs::space(chosen).available);
  report.fields["output_dir"].update({{"usable", true}, {"free_bytes", free_bytes}});
  report.show(fmt::format("\noutput_dir: {} is writable and shared by all ranks, with {} free", output_dir,
                          in_units(free_bytes)));
  return chosen;
}

}  // namespace dpo
