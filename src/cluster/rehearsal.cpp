#include "src/cluster/rehearsal.hpp"

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <numeric>

#include "io/publish.hpp"
#include "src/config/command_line.hpp"
#include "src/data/lengths.hpp"
#include "src/plan/explanation.hpp"
#include "src/train/machine.hpp"
#include "src/train/trainer.hpp"

namespace dpo {
namespace {

namespace fs = std::filesystem;

constexpr int kSteps = 3;
constexpr double kLossTolerance = 0.03;
constexpr double kNormTolerance = 0.05;  // relative

// Heads of 128 with grouped queries, as most models have.
constexpr std::string_view kModel = R"({"model_type": "llama", "architectures": ["LlamaForCausalLM"],
  "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 2,
  "num_key_value_heads": 1, "vocab_size": 512, "max_position_embeddings": 512, "torch_dtype": "bfloat16"})";
constexpr std::string_view kLengths = "prompt,chosen,rejected\n21,40,33\n70,17,26\n";
constexpr std::int64_t kVocabulary = 512;

Options options_for(const fs::path& folder) {
  const std::string model = folder, lengths = folder / "lengths.csv";
  // The rate is 2^-12, a whole number of bf16's steps at these weights: a smaller update would be rounded away.
  return parse_command_line(std::array{"bench", "--model_name_or_path", model.c_str(), "--lengths", lengths.c_str(),
                                       "--random_weights", "--learning_rate=0.000244140625", "--beta=0.02",
                                       "--lr_scheduler_type=constant", "--precompute_ref_log_probs=false"})
      .options;
}

struct Rehearsed {
  std::string plan;
  std::vector<RehearsedStep> steps;
};

/// Each step has the same pairs, once for each rank. So the numbers do not depend on the rank count, and the loss falls
/// only if the updates are right.
Rehearsed train(const RankContext& context, const Hardware& hardware, Options options) {
  const Examples distinct = pairs_of_lengths(options, kVocabulary);
  std::vector<Example> pairs;
  for (int rank = 0; rank < hardware.ranks; ++rank) pairs.insert(pairs.end(), distinct.begin(), distinct.end());
  options.global_batch_size = std::ssize(pairs);
  options.max_steps = kSteps;
  options.shuffle = false;

  Setup setup(context.world, options, true);
  Job job = setup.job(hardware, true);
  const Sources sources = setup.open(job);
  const RunSpec spec = RunSpec::make(options, job, sources, pairs, {}, hardware);
  spec.require_fit();
  Rehearsed rehearsed{describe(spec.plan, spec.job, spec.workload, spec.hardware)};
  Trainer trainer(context, spec, [](std::string_view /*line*/) {});
  for (int step = 0; step < kSteps; ++step) {
    const StepRecord record = trainer.step(step);
    rehearsed.steps.push_back({{}, record.grad_norm});
    for (const auto& result : record.results) rehearsed.steps.back().losses.push_back(result.loss);
  }
  trainer.synchronize();
  return rehearsed;
}

double mean_loss(const RehearsedStep& step) {
  return std::accumulate(step.losses.begin(), step.losses.end(), 0.0) / static_cast<double>(step.losses.size());
}

/// The tiny model's pairs are short, so under `auto` they would never meet the kernel that long ones get.
bool long_pairs_take_cudnn(const Hardware& hardware) {
  constexpr std::int64_t kLong = 16384;
  const AttentionShape shape{.spec = {.heads = 2, .kv_heads = 1, .key_size = 128, .value_size = 128},
                             .type = DType::bfloat16,
                             .rows = kLong,
                             .segments = 1,
                             .longest = kLong,
                             .has_backward = true,
                             .capability = hardware.capability};
  return hardware.is_gpu && choose_attention(shape, std::nullopt, kLong) == AttentionKernel::cudnn;
}

void compare(const Rehearsed& tried, const Rehearsed& expected, const char* field, DoctorReport& report) {
  report.show("\nrehearsal of a tiny model, " + tried.plan);
  Json& fields = report.fields[field] = {{"plan", tried.plan}};
  for (int step = 0; step < kSteps; ++step) {
    const RehearsedStep &is = tried.steps[step], &should = expected.steps[step];
    fields["steps"].push_back({{"loss", mean_loss(is)},
                               {"cpu_loss", mean_loss(should)},
                               {"grad_norm", is.grad_norm},
                               {"cpu_grad_norm", should.grad_norm}});
    report.show(fmt::format("  step {}: loss {:.4f}, grad_norm {:.4f}; unsharded on the CPU {:.4f}, {:.4f}", step + 1,
                            mean_loss(is), is.grad_norm, mean_loss(should), should.grad_norm));
  }
  const std::optional<std::string> fault = disagreement(tried.steps, expected.steps);
  fields["agrees"] = !fault;
  if (fault) {
    report.problems.push_back(fmt::format(
        "the rehearsal went wrong: {}. Train nothing on these nodes; try another value of attention, and report this.",
        *fault));
  }
}

}  // namespace

std::optional<std::string> disagreement(std::span<const RehearsedStep> tried, std::span<const RehearsedStep> expected) {
  const auto agree = [](double one, double other, double tolerance) { return std::abs(one - other) <= tolerance; };
  for (std::size_t step = 0; step < expected.size(); ++step) {
    const RehearsedStep &is = tried[step], &should = expected[step];
    for (std::size_t pair = 0; pair < should.losses.size(); ++pair) {
      if (agree(is.losses[pair], should.losses[pair], kLossTolerance)) continue;
      return fmt::format("in step {}, pair {} has a loss of {:.4f}, and {:.4f} on the CPU", step + 1, pair + 1,
                         is.losses[pair], should.losses[pair]);
    }
    if (agree(is.grad_norm, should.grad_norm, kNormTolerance * should.grad_norm)) continue;
    return fmt::format("in step {}, the gradient's norm is {:.4g}, and {:.4g} on the CPU", step + 1, is.grad_norm,
                       should.grad_norm);
  }
  return std::nullopt;
}

void rehearse(const RankContext& context, const Hardware& hardware, const LayoutOptions& given,
              const fs::path& shared_folder, DoctorReport& report) {
  const World& world = context.world;
  std::string folder = draft_of(shared_folder / "doctor");
  world.broadcast(folder);
  std::optional<Draft> draft;
  world.on_leader([&] {
    draft.emplace(folder);
    fs::create_directory(folder);
    write_files(folder, {{"config.json", std::string(kModel)}, {"lengths.csv", std::string(kLengths)}});
  });

  Options plain = options_for(folder), hardest = plain;
  hardest.attention = given.attention;
  hardest.zero_stage = 3;
  hardest.offload_optimizer = hardest.offload_param = hardest.activation_offloading = true;
  hardest.gradient_checkpointing = true;
  const Rehearsed tried = train(context, hardware, hardest);
  std::optional<Rehearsed> with_cudnn;
  if (given.attention == "auto" && context.world.min(long_pairs_take_cudnn(hardware) ? 1 : 0) == 1) {
    hardest.attention = "cudnn";
    with_cudnn = train(context, hardware, hardest);
  }

  plain.device = "cpu";
  plain.zero_stage = 0;
  Machine cpu(world, plain);
  const Rehearsed expected = train(cpu.start(), cpu.hardware(), plain);

  compare(tried, expected, "rehearsal", report);
  if (with_cudnn) compare(*with_cudnn, expected, "cudnn_rehearsal", report);
}

}  // namespace dpo
