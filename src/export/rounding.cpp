#include "src/export/rounding.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace dpo {
namespace {

constexpr std::int64_t kBatchValues = std::int64_t{1} << 19;
constexpr std::int64_t kSampleValues = std::int64_t{1} << 16;  ///< of each tensor

/// Works on this rank's masters through host memory, a batch at a time.
class Rounder {
 public:
  Rounder(const RankContext& context, OptimizerState& state, DType type)
      : context_(context), state_(state), type_(type) {}

  void round(int unit) {
    const std::int64_t end = state_.first_held(unit) + state_.shard_size(unit);
    for (std::int64_t first = state_.first_held(unit); first < end; first += kBatchValues) {
      const std::int64_t count = std::min(kBatchValues, end - first);
      fetch(unit, first, count);
      state_.store(StateKind::masters, unit, first, std::span(rounded_).first(count));
    }
  }

  /// Elements [from, to) of `unit` are the values of the tensor `name` from element `first` on.
  void compare(int unit, std::int64_t from, std::int64_t to, const TensorFiles& start, const std::string& name,
               std::int64_t first) {
    const std::int64_t count = to - from;
    fetch(unit, from, count);
    const Tensor stored = Tensor::dense(stored_.data(), start.find(name)->type, 1, count);
    start.read(name, first * size_of(stored.type), {stored.data, static_cast<std::size_t>(stored.bytes())});
    context_.host.convert(Tensor::dense(start_.data(), DType::float32, 1, count), stored);
    for (std::int64_t i = 0; i < count; ++i) {
      if (exact_[i] == start_[i]) continue;
      ++counts_[0];
      if (rounded_[i] == start_[i]) ++counts_[1];
    }
  }

  /// Of the compared weights that training changed, the share that rounds back to its start. Collective.
  double share_undone() {
    context_.world.sum(counts_);
    return counts_[0] > 0 ? counts_[1] / counts_[0] : 0;
  }

 private:
  void fetch(int unit, std::int64_t first, std::int64_t count) {
    state_.fetch(StateKind::masters, unit, first, std::span(exact_).first(count));
    const Tensor stored = Tensor::dense(stored_.data(), type_, 1, count);
    context_.host.convert(stored, Tensor::dense(exact_.data(), DType::float32, 1, count));
    context_.host.convert(Tensor::dense(rounded_.data(), DType::float32, 1, count), stored);
  }

  const RankContext& context_;
  OptimizerState& state_;
  DType type_;
  std::vector<float> exact_ = std::vector<float>(kBatchValues), stored_ = exact_, rounded_ = exact_;
  std::vector<float> start_ = std::vector<float>(kSampleValues);
  std::array<double, 2> counts_{};  ///< changed, undone
};

void compare_with_start(Rounder& rounder, const OptimizerState& state, const TensorFiles& start) {
  for (int unit = 0; unit < std::ssize(state.layout().units); ++unit) {
    const std::int64_t held = state.first_held(unit);
    for (const StoredParameter& stored : state.layout().units[unit].parameters) {
      std::int64_t at = stored.matrix_offset / size_of(DType::float32);
      for (const Piece& piece : stored.parameter.pieces) {
        const std::int64_t values = piece.rows * stored.parameter.columns;
        const std::int64_t from = std::max(at, held);
        const std::int64_t to =
            std::min(at + std::min(values, kSampleValues), state.held(unit).end / size_of(DType::float32));
        if (from < to && start.find(piece.name) != nullptr)
          rounder.compare(unit, from, to, start, piece.name, piece.rows_before * stored.parameter.columns + from - at);
        at += values;
      }
    }
  }
}

}  // namespace

std::string measure_rounding(const RankContext& context, const Job& job, const WeightSource& start,
                             Optimizer& optimizer, const std::function<std::vector<ExampleResult>()>& score,
                             DType type) {
  const std::vector<ExampleResult> before = score();
  OptimizerState& state = optimizer.state();
  Rounder rounder(context, state, type);
  context.world.together([&] {
    const int rank = context.world.rank();
    if (start.files && start.stored_format == Format::dense && rank < state.sharding().ranks) {
      try {
        compare_with_start(rounder, state, *start.files);
      } catch (const std::runtime_error&) {  // the starting weights have gone, which costs only the share
      }
    }
    for (int unit = 0; unit < std::ssize(state.layout().units); ++unit) rounder.round(unit);
  });
  const double undone = rounder.share_undone();
  optimizer.publish();
  const std::vector<ExampleResult> after = score();

  double trained = 0, moved = 0, answers = 0;
  for (std::size_t i = 0; i < before.size(); ++i) {
    for (std::size_t k = 0; k < before[i].completions.size(); ++k, ++answers) {
      trained += std::abs(before[i].completions[k].log_ratio());
      moved += std::abs(after[i].completions[k].logp - before[i].completions[k].logp);
    }
  }
  std::string note = fmt::format("rounding to {} for the export ", type == DType::bfloat16 ? "bfloat16" : "float16");
  if (undone > 0) note += fmt::format("puts {:.3g}% of the changed weights back where they started. It ", 100 * undone);
  note += fmt::format("moves the scores of {} probe answers by {:.3g}{} on average", answers, moved / answers,
                      job.policy.architecture.has_score_head ? "" : " nats");
  if (job.reference_kind != ReferenceKind::none) {
    note += fmt::format(", where they lie {:.3g} from the reference", trained / answers);
  }
  if (type == job.compute_type) note += " (training computed with the rounded weights too)";
  return note + ". export_dtype: float32 keeps all of the update.";
}

}  // namespace dpo
