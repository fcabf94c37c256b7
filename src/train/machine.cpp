#include "src/train/machine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "kernels/errors.hpp"
#include "mpi/cores.hpp"
#include "mpi/gpu_choice.hpp"
#include "mpi/stop.hpp"
#include "mpi/watchdog.hpp"
#include "src/plan/library_memory.hpp"
#include "src/plan/measurements.hpp"
#include "src/train/gpu_libraries.hpp"

namespace dpo {
namespace {

constexpr int kOldestCapability = 80;  // bf16 products and cuDNN's fused attention start with Ampere
constexpr std::int64_t kNcclGrain = std::int64_t{64} << 20;  // so that a restart is likely to make the same plan
constexpr double kAssumedHostGibPerGpu = 128;
constexpr int kAssumedCoresPerGpu = 12;

const Card& present_or_usual_card() {
  std::string why_none;
  const std::vector<Gpu> gpus = visible_gpus(why_none);
  const bool has_one = !gpus.empty() && gpus.front().capability >= kOldestCapability;
  return has_one ? card_like(gpus.front().capability, gpus.front().bytes) : card_named("h100");
}

std::vector<RankView> views_of_all(const World& world, const std::vector<Gpu>& gpus) {
  nlohmann::json mine;
  for (const Gpu& gpu : gpus) {
    mine.push_back(
        {std::vector<char>(gpu.uuid.begin(), gpu.uuid.end()), gpu.numa_node, granted_cores_on(gpu.numa_node).size()});
  }
  std::vector<RankView> views;
  for (const std::string& text : world.all_gather(mine.dump())) {
    RankView view{world.node_leaders()[views.size()]};
    for (const nlohmann::json& gpu : nlohmann::json::parse(text))
      view.gpus.push_back({gpu[0].dump(), gpu[1].get<int>(), gpu[2].get<int>()});
    views.push_back(std::move(view));
  }
  return views;
}

}  // namespace

Machine::Machine(const World& world, const Options& options) : world_(world) {
  const Watchdog::Limited limited("finding the GPUs");
  hardware_.ranks = world.size();
  hardware_.ranks_in_node = static_cast<int>(world.max(world.ranks_in_node()));
  hardware_.has_equal_nodes = hardware_.ranks_in_node * world.nodes() == world.size();
  hardware_.threads = static_cast<int>(world.min(world.threads()));
  hardware_.host_bytes = world.min(granted_host_bytes());
  hardware_.gpu_bytes = std::numeric_limits<std::int64_t>::max();

  const CudaVersions versions = options.device == "cpu" ? CudaVersions() : cuda_versions();
  world.together([&] { check_driver(versions); });
  std::string why_none;
  const std::vector<Gpu> gpus = options.device == "cpu" ? std::vector<Gpu>{} : visible_gpus(why_none);
  if (options.device == "cuda" || world.max(std::ssize(gpus)) > 0) {
    world.together([&] {
      if (!gpus.empty()) return;
      throw InputError(fmt::format("device: rank {} sees no GPU ({}). Give every rank a GPU, or set device: cpu.",
                                   world.rank(), why_none));
    });
    take_gpu(gpus, options.share_gpus);
    world.together([&] {
      if (options.fp8 != "false" && hardware_.has_fp8()) check_cublas_for_fp8(versions);
      if (world.size() > 1) check_nccl(nccl_version());
    });
  }
  if (options.gpu_memory_gib) hardware_.gpu_bytes = std::min(hardware_.gpu_bytes, from_gib(*options.gpu_memory_gib));
  if (options.host_memory_gib)
    hardware_.host_bytes = std::min(hardware_.host_bytes, from_gib(*options.host_memory_gib));
}

void Machine::take_gpu(const std::vector<Gpu>& gpus, bool may_share) {
  const std::vector<GpuChoice> choices = choose_gpus(views_of_all(world_, gpus));
  const GpuChoice& choice = choices[world_.rank()];
  const Gpu& gpu = gpus[choice.index];
  world_.together([&] {
    if (choice.sharers > 1 && !may_share) {
      throw InputError(
          fmt::format("{} ranks would share one GPU: rank {} sees {}, on a node with {} ranks. Start one rank "
                      "for each GPU, or set share_gpus: true for a test, or device: cpu.",
                      choice.sharers, world_.rank(), gpus.size(), world_.ranks_in_node()));
    }
    if (gpu.capability < kOldestCapability) {
      throw InputError(
          fmt::format("device: the {} of rank {} has no bf16 products. Use an Ampere or later GPU, or set "
                      "device: cpu.",
                      gpu.name, world_.rank()));
    }
  });
  gpu_index_ = choice.index;
  sharers_ = choice.sharers;
  if (choice.near_share >= hardware_.threads) near_cores_ = granted_cores_on(gpu.numa_node);
  if (const auto blind = std::ranges::find(choices, false, &GpuChoice::sees_peers); blind != choices.end()) {
    hidden_gpus_ = fmt::format(
        "rank {} cannot see the GPUs of its node's other ranks, and NCCL may then fail or go through the host. Ask "
        "SLURM for --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none, and set no "
        "CUDA_VISIBLE_DEVICES for a single rank.",
        blind - choices.begin());
  }
  hardware_.shares_gpus = world_.max(choice.sharers) > 1;
  hardware_.is_gpu = true;
  hardware_.name = gpu.name;
  hardware_.capability = static_cast<int>(world_.min(gpu.capability));
  hardware_.card = &card_like(hardware_.capability, world_.min(gpu.bytes));
  // The card's size, not what is free now: the same command must make the same plan.
  hardware_.gpu_bytes = world_.min(gpu.bytes / choice.sharers);
}

RankContext Machine::start(std::span<const GroupUse> groups) {
  const Watchdog::Limited limited("starting the devices");
  if (!near_cores_.empty()) bind_to(near_cores_);
  // Beside a GPU, one core stays free to launch its kernels.
  host_ = make_portable_backend(hardware_.is_gpu ? std::max(1, hardware_.threads - 1) : hardware_.threads, gpu_index_);
  if (hardware_.is_gpu) gpu_ = make_cuda_backend(gpu_index_);
  Backend& device = gpu_ ? *gpu_ : *host_;

  const auto in_use = [&] {
    static_cast<void>(world_.min(0));  // ranks that share the card have all got here
    return device.bytes_in_use() / sharers_;
  };
  const std::int64_t before = in_use();
  static_cast<void>(world_.min(0));
  try {
    connect(device, groups);
  } catch (const Stopped&) {
    throw;
  } catch (const std::runtime_error& error) {
    if (!hidden_gpus_) throw;
    throw std::runtime_error(fmt::format("{}. The likely cause: {}", error.what(), *hidden_gpus_));
  }
  nccl_bytes_ = world_.max(in_use() - before);
  const std::int64_t each = nccl_bytes_ / std::max<std::int64_t>(1, world_.max(collectives_->communicators()));
  // A shared card's figure holds whatever else runs on it.
  if (gpu_ && !hardware_.shares_gpus && world_.size() > 1 && each > communicator_bytes(hardware_))
    hardware_.communicator_bytes = round_up(each, kNcclGrain);
  return {world_, device, *host_, *collectives_};
}

void Machine::connect(Backend& device, std::span<const GroupUse> groups) {
  collectives_.emplace(world_, device,
                       gpu_ ? make_nccl_transport(world_, device, hardware_.shares_gpus) : make_mpi_transport(world_));
  for (const GroupUse& use : groups) collectives_->open(use.group, use.with_all_to_all);
}

Machine::~Machine() {
  const Watchdog::Limited limited("shutting down the devices");
  collectives_.reset();
  gpu_.reset();
}

namespace {

Hardware described_or_present(const World& world, const Options& options) {
  if (options.gpu.empty() && !options.nodes && !options.gpus_per_node && !options.gpu_memory_gib)
    return Machine(world, options).hardware();
  Hardware hardware;
  hardware.assume(options.gpu.empty() ? present_or_usual_card() : card_named(options.gpu));
  if (options.device == "cpu") hardware = {.gpu_bytes = hardware.gpu_bytes};
  hardware.ranks_in_node = static_cast<int>(options.gpus_per_node.value_or(world.ranks_in_node()));
  hardware.ranks = static_cast<int>(options.nodes.value_or(world.nodes())) * hardware.ranks_in_node;
  hardware.shares_gpus = options.share_gpus;
  hardware.threads =
      static_cast<int>(options.cpus_per_task.value_or(hardware.is_gpu ? kAssumedCoresPerGpu : world.threads()));
  if (options.gpu_memory_gib) hardware.gpu_bytes = from_gib(*options.gpu_memory_gib);
  hardware.host_bytes = from_gib(options.host_memory_gib.value_or(kAssumedHostGibPerGpu * hardware.ranks_in_node));
  return hardware;
}

}  // namespace

Hardware hardware_to_plan_for(const World& world, const Options& options) {
  Hardware hardware = described_or_present(world, options);
  if (!options.measured_speeds.empty()) adopt_measurements(hardware, options.measured_speeds);
  return hardware;
}

}  // namespace dpo
