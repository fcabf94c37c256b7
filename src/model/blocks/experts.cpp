#include "src/model/blocks/experts.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "src/model/blocks/block.hpp"
#include "src/model/grouped_linear.hpp"
#include "src/model/token_exchange.hpp"

namespace dpo {
namespace {

/// The rows that the experts work on, a row for each choice.
struct Routed {
  ExpertRows rows;
  Tensor sorted;  ///< the experts' inputs or outputs, or their gradients
  Tensor projected, activated, d_weights;
};

/// All that it needs for a chunk's sorted rows. Sorting is cheap, so the backward pass does it again.
struct Workspace {
  Workspace() = default;
  Workspace(Arena& arena, const ExpertsSpec& spec, std::int64_t hidden_size, const DecoderShape& shape) {
    const std::int64_t experts = spec.router.experts, top_k = spec.router.top_k, projected = 2 * spec.intermediate_size;
    const auto take = [&](DType type, std::int64_t rows, std::int64_t columns = 1) {
      return arena.take(Part::scratch, Memory::device, type, rows, columns);
    };
    const auto take_rows = [&](std::int64_t tokens) {
      return ExpertRows{take(DType::int32, tokens, top_k), take(DType::int32, tokens * top_k),
                        take(DType::float32, tokens * top_k), take(DType::int32, experts + 1),
                        take(DType::int32, ceil_div(tokens, ExpertRows::kRunTokens), experts)};
    };
    sorted = take_rows(shape.chunk.tokens);
    std::int64_t rows = shape.chunk.tokens * top_k;
    if (spec.ranks > 1) {
      exchange = {arena, shape, hidden_size, top_k, spec.ranks};
      rows = exchange.choices.elements();
      gathered = {take_rows(exchange.choices.rows), take(shape.type, rows, hidden_size),
                  take(shape.type, rows, projected), take(shape.type, rows, spec.intermediate_size),
                  take(DType::float32, shape.has_backward ? rows : 0, kRowParts)};
    }
    grouped = {arena, shape, rows, experts, projected * hidden_size, std::max(projected, hidden_size)};
  }

  ExpertRows sorted;
  GroupedBuffers grouped;
  // Where ranks share out the experts:
  ExchangeBuffers exchange;
  Routed gathered;  ///< for the tokens of one round
};

class Experts final : public Block {
 public:
  Experts(const ExpertsSpec& spec, std::int64_t hidden_size, const NormStyle& norm)
      : spec_(spec),
        hidden_size_(hidden_size),
        size_(spec.intermediate_size),
        shared_size_(spec.shared ? spec.shared->intermediate_size : 0),
        experts_(spec.router.experts),
        top_k_(spec.router.top_k),
        logits_(experts_ + (spec.shared_gate.empty() ? 0 : 1)),
        norm_(norm) {}

  enum Norms : std::uint8_t { kBeforeRouter, kBeforeShared, kBeforeRouted, kAfterShared, kAfterRouted, kNorms };
  enum Modules : std::uint8_t {
    kRouter = kNorms,
    kGateUp,
    kDown,
    kSharedGateUp,
    kSharedDown,
    kLogitBias,
    kChoiceBias,
    kExpertScales,
    kGateUpBiases,
    kDownBiases
  };
  [[nodiscard]] std::vector<Module> modules() const override {
    const std::string router(spec_.names.router), experts(spec_.names.experts);
    const auto vector = [](bool is_there, Role role, const std::string& name, std::int64_t size, Start start) {
      return vector_module(role, is_there ? name : "", size, start);
    };
    const auto biases = [&](std::string_view stack, std::int64_t outputs) {
      Module module = vector(spec_.has_biases, Role::norm, fmt::format("{}{}_bias", experts, stack), experts_ * outputs,
                             Start::zeros);
      for (Piece& piece : module.weight.pieces) piece.shape = {experts_, outputs};
      return module;
    };
    const auto norm = [&](const char* name) {
      return norm_module(spec_.has_own_norms ? name : "", hidden_size_, norm_);
    };
    const MlpSpec::Names shared = spec_.shared.value_or(MlpSpec{}).names;
    const ExpertsSpec::OldNames& old = spec_.old_names;
    return {vector(spec_.has_own_norms, Role::small, "router.scale", hidden_size_, Start::ones),
            norm("pre_feedforward_layernorm"),
            norm("pre_feedforward_layernorm_2"),
            norm("post_feedforward_layernorm_1"),
            norm("post_feedforward_layernorm_2"),
            router_module(),
            stack_module(kGateUp, kGateUpStack, {old.gate, old.up}),
            stack_module(kDown, kDownStack, {old.down}),
            linear_module({{shared.gate, shared_size_}, {shared.up, shared_size_}}, hidden_size_, false),
            linear_module({{shared.down, spec_.shared ? hidden_size_ : 0}}, shared_size_, false),
            vector(spec_.has_biases, Role::norm, router + ".bias", experts_, Start::zeros),
            vector(spec_.router.is_sigmoid, Role::buffer, router + kChoiceBiasName, experts_, Start::zeros),
            vector(spec_.has_own_norms, Role::small, "router.per_expert_scale", experts_, Start::ones),
            biases(kGateUpStack, 2 * size_),
            biases(kDownStack, hidden_size_)};
  }

  // Those with top_k times a width hold the chunk's sorted rows.
  enum Activations : std::uint8_t {
    kScores,
    kChoices,
    kWeights,
    kProjected,
    kSharedProjected,
    kSharedOutput,  ///< before its norm, as the next
    kRoutedOutput,
    kInverseRms,  ///< of the norm in use
    kBranch,      ///< what that norm gives, going either way
    kSorted,      ///< the experts' inputs or outputs, or their gradients
    kActivated,
    kSharedActivated,
    kDBranch,
    kDWeights,
    kDGate,
    kDScores,
    kDLogits
  };
  [[nodiscard]] std::vector<Activation> activations() const override {
    const std::int64_t normed = spec_.has_own_norms ? hidden_size_ : 0;
    const std::int64_t logits = round_up(logits_, 8);       // whole 16 bytes
    const std::int64_t rows = communicates() ? 0 : top_k_;  // other ranks' tokens are too many to save
    return {{Lifetime::saved, logits, Cells::floats},
            {Lifetime::saved, top_k_, Cells::floats},
            {Lifetime::saved, top_k_, Cells::floats},
            {Lifetime::saved, rows * 2 * size_},
            {Lifetime::saved, 2 * shared_size_, Cells::with_lora_columns},
            {Lifetime::saved, normed},
            {Lifetime::saved, normed},
            {Lifetime::scratch, normed > 0 ? 1 : 0, Cells::floats},
            {Lifetime::scratch, normed, Cells::with_lora_columns},
            {Lifetime::scratch, rows * hidden_size_},
            {Lifetime::scratch, rows * size_},
            {Lifetime::scratch, shared_size_, Cells::with_lora_columns},
            {Lifetime::gradient, std::max(hidden_size_, shared_size_)},
            {Lifetime::gradient, top_k_ * kRowParts, Cells::floats},
            {Lifetime::gradient, logits_ > experts_ ? kRowParts : 0, Cells::floats},
            {Lifetime::gradient, experts_, Cells::floats},
            {Lifetime::gradient, logits, Cells::with_lora_columns}};
  }

  [[nodiscard]] BlockCost cost() const override {
    const std::int64_t norms = spec_.has_own_norms ? 2 * kNorms * hidden_size_ : 0;
    return {.values_moved = static_cast<double>(top_k_ * (3 * size_ + 3 * hidden_size_) + 3 * shared_size_ + norms),
            .expert_weights = static_cast<double>(top_k_ * 3 * size_ * hidden_size_)};
  }

  [[nodiscard]] bool communicates() const override { return spec_.ranks > 1; }

  [[nodiscard]] std::string gpu_obstacle() const override {
    if (size_ % 8 == 0) return {};
    return fmt::format("an expert's intermediate size must be a multiple of 8; it is {}", size_);
  }

  [[nodiscard]] BlockMemory memory(const DecoderShape& shape) const override {
    Arena counter;
    const Workspace counted(counter, spec_, hidden_size_, shape);
    return {.workspace = counter.footprint().of(Memory::device)};
  }

  void start(Backend& /*backend*/, const DecoderShape& shape, const Tensor& /*constants*/,
             const Tensor& workspace) override {
    Arena arena(workspace);
    workspace_ = {arena, spec_, hidden_size_, shape};
  }

  void forward(const BlockCall& call, const Tensor& x, const Tensor& out, const Tensor& addend) const override {
    if (x.rows == 0) return out ? forward_among_ranks(call, x, out, {}) : void();
    Backend& backend = call.backend;
    ExpertKernels& kernels = backend.experts();
    const Routing routing = routing_of(call);
    call.linear(kRouter, normed(call, kBeforeRouter, x), routing.scores);
    kernels.route(routing);
    const ExpertRows rows = sort(call, routing, workspace_.sorted);
    const RouterBooks& books = call.routers;
    if (books.load) kernels.count_load(books.load.row_range(call.layer, 1), rows);
    if (books.tallies && call.chunk.is_fed_whole)
      kernels.tally(books.tallies, routing, counted(call), call.chunk.device_segments);

    if (!communicates()) project(call, own_routed(call, rows), normed(call, kBeforeRouted, x));
    if (spec_.shared) call.linear(kSharedGateUp, normed(call, kBeforeShared, x), call[kSharedProjected]);
    if (!out) return;

    const auto add_routed = [&](const Tensor& sums, const Tensor& before) {
      if (communicates()) return forward_among_ranks(call, normed(call, kBeforeRouted, x), sums, before);
      kernels.combine(sums, outputs_of(call, own_routed(call, rows)), rows, before);
    };
    if (spec_.shared) kernels.glu(call[kSharedActivated], shared_glu(call));
    if (!spec_.has_own_norms) {
      if (spec_.shared) call.linear(kSharedDown, call[kSharedActivated], out, addend);
      return add_routed(out, spec_.shared ? out : addend);
    }
    call.linear(kSharedDown, call[kSharedActivated], call[kSharedOutput]);
    add_routed(call[kRoutedOutput], {});
    backend.scale_add(out, 1, normed(call, kAfterShared, call[kSharedOutput]), addend);
    backend.scale_add(out, 1, normed(call, kAfterRouted, call[kRoutedOutput]), out);
  }

  /// Nothing is cheap: its parts take turns in the same buffers, so backward() fills each when its turn comes.
  void recompute(const BlockCall& /*call*/, const Tensor& /*x*/) const override {}

  /// A mixer comes before it, so there is always a `dx`.
  void backward(const BlockCall& call, const Tensor& x, const Tensor& d_out, const Tensor& dx) const override {
    if (x.rows == 0) return backward_among_ranks(call, {}, x, d_out, dx);
    for (const Tensor& sums : {dx, call[kDWeights], call[kDGate]}) call.backend.zero(sums, Stream::compute);
    const ExpertRows rows = sort(call, routing_of(call), workspace_.sorted);
    routed_backward(call, rows, x, d_out, dx);
    if (spec_.shared) shared_backward(call, x, d_out, dx);
    router_backward(call, rows, x, dx);
  }

 private:
  [[nodiscard]] Module router_module() const {
    const std::string_view name = spec_.has_old_names ? spec_.old_names.router : spec_.names.router;
    Module router = linear_module({{name, experts_}, {spec_.shared_gate, logits_ - experts_}}, hidden_size_, false);
    router.weight.is_router = true;
    if (!spec_.has_own_norms) router.weight.pieces.front().parameter = std::string(spec_.names.router) + ".weight";
    return router;
  }

  [[nodiscard]] Stack stack_of(int module) const {
    const std::int64_t inputs = module == kDown ? size_ : hidden_size_;
    const std::int64_t outputs = module == kDown ? hidden_size_ : 2 * size_;
    return {experts_, spec_.is_transposed ? inputs : outputs, spec_.is_transposed, spec_.ranks};
  }

  /// In files with old names, each expert has a tensor for each of the `parts`.
  [[nodiscard]] Module stack_module(int module, std::string_view stack_name,
                                    const std::vector<std::string_view>& parts) const {
    const Stack stack = stack_of(module);
    Parameter weight{Role::experts, {}, (module == kDown ? 1 : 2) * size_ * hidden_size_ / stack.rows};
    weight.stack = stack;
    const std::string name = fmt::format("{}{}", spec_.names.experts, stack_name);
    const ExpertsSpec::OldNames& old = spec_.old_names;
    if (!spec_.has_old_names || old.up.empty()) {
      weight.pieces = {{.name = spec_.has_old_names ? fmt::format("{}.{}.weight", old.experts, parts.front()) : name,
                        .rows = experts_ * stack.rows,
                        .shape = {experts_, stack.rows, weight.columns},
                        .parameter = name}};
      return {weight};
    }
    const std::int64_t rows = stack.rows / std::ssize(parts);
    for (std::int64_t expert = 0; expert < experts_; ++expert) {
      for (const std::string_view part : parts) {
        weight.pieces.push_back({.name = fmt::format("{}.{}.{}.weight", old.experts, expert, part),
                                 .rows = rows,
                                 .parameter = name,
                                 .first_row = std::ssize(weight.pieces) * rows});
      }
    }
    return {weight};
  }

  [[nodiscard]] Tensor by_row(const Tensor& by_token) const {
    return Tensor::dense(by_token.data, by_token.type, by_token.rows * top_k_, by_token.columns / top_k_);
  }
  [[nodiscard]] Routing routing_of(const BlockCall& call) const {
    return {spec_.router,
            call[kScores].column_range(0, logits_),
            Tensor::dense(call[kChoices].data, DType::int32, call[kChoices].rows, top_k_),
            call[kWeights],
            call.weight(kLogitBias),
            call.weight(kChoiceBias),
            call.weight(kExpertScales)};
  }
  [[nodiscard]] static CountedTokens counted(const BlockCall& call) {
    return {call.chunk.tokens_of(call.tables.owners), call.chunk.tokens_of(call.tables.repeats)};
  }
  [[nodiscard]] ExpertRows sort(const BlockCall& call, const Routing& routing, const ExpertRows& room) const {
    const std::int64_t tokens = routing.choices.rows;
    const ExpertRows rows{room.places.top(tokens), room.experts.top(tokens * top_k_), room.weights.top(tokens * top_k_),
                          room.offsets, room.counts.top(ceil_div(tokens, ExpertRows::kRunTokens))};
    call.backend.experts().sort(routing, rows);
    return rows;
  }
  [[nodiscard]] Routed own_routed(const BlockCall& call, const ExpertRows& rows) const {
    return {rows, by_row(call[kSorted]), by_row(call[kProjected]), by_row(call[kActivated]), by_row(call[kDWeights])};
  }
  /// The choices, by all ranks' tokens, of this rank's experts.
  [[nodiscard]] Routed gathered_routed(const BlockCall& call, const TokenExchange& round) const {
    const Routed& room = workspace_.gathered;
    const ExpertRows rows = sort(call, round.gather_routing(routing_of(call)), room.rows);
    const std::int64_t most = rows.places.elements();
    return {rows, room.sorted.top(most), room.projected.top(most), room.activated.top(most), room.d_weights.top(most)};
  }
  [[nodiscard]] std::vector<TokenExchange> rounds(const BlockCall& call) const {
    return TokenExchange::rounds(call.backend, workspace_.exchange, stack_of(kDown), call.chunk);
  }
  [[nodiscard]] GroupedLinear product(const BlockCall& call, int module, const ExpertRows& rows) const {
    return {call.backend, stack_of(module), call.weights_of(module), rows.offsets, workspace_.grouped};
  }
  [[nodiscard]] WeightedGlu routed_glu(const Routed& routed) const {
    return {spec_.activation, spec_.is_clamped, routed.projected, routed.rows.weights, routed.rows.filled()};
  }
  [[nodiscard]] WeightedGlu shared_glu(const BlockCall& call) const {
    return {spec_.activation, false, call[kSharedProjected],
            logits_ > experts_ ? call[kScores].column_range(experts_, 1) : Tensor{}};
  }

  [[nodiscard]] Norm norm_of(const BlockCall& call, Norms norm, const Tensor& input) const {
    return {input, call.weight(norm), call[kInverseRms], norm_.epsilon, norm_.offset};
  }
  /// `input` after that norm, if it has one. It holds until the next norm.
  [[nodiscard]] const Tensor& normed(const BlockCall& call, Norms norm, const Tensor& input) const {
    if (!spec_.has_own_norms) return input;
    call.backend.normalize(norm_of(call, norm, input), call[kBranch]);
    return call[kBranch];
  }
  /// The gradient of a branch's `output`, before its norm.
  [[nodiscard]] const Tensor& before_norm(const BlockCall& call, Norms norm, int output, const Tensor& d_out) const {
    if (!spec_.has_own_norms) return d_out;
    const Tensor& room = normed(call, norm, call[output]);
    call.backend.normalize_backward(norm_of(call, norm, call[output]), d_out, {}, room, call.d_weight(norm));
    return room;
  }
  [[nodiscard]] static Tensor d_branch(const BlockCall& call, std::int64_t columns) {
    return Tensor::dense(call[kDBranch].data, call[kDBranch].type, call[kDBranch].rows, columns);
  }
  /// Adds d_branch() to `dx`, through the norm that was computed last.
  void add_branch(const BlockCall& call, Norms norm, const Tensor& x, const Tensor& dx) const {
    const Tensor d_normed = d_branch(call, hidden_size_);
    if (!spec_.has_own_norms) return call.backend.scale_add(dx, 1, d_normed, dx);
    call.backend.normalize_backward(norm_of(call, norm, x), d_normed, dx, dx, call.d_weight(norm));
  }
  /// Two modules read x, so each fills its LoRA columns again.
  void linear_branch_backward(const BlockCall& call, Norms norm, int module, const Tensor& x, const Tensor& dy,
                              const Tensor& dx) const {
    const Tensor& input = normed(call, norm, x);
    call.linear(module, input, {});
    call.linear_backward(module, input, dy, d_branch(call, hidden_size_));
    add_branch(call, norm, x, dx);
  }

  void project(const BlockCall& call, const Routed& routed, const Tensor& input) const {
    call.backend.experts().dispatch(routed.sorted, input, routed.rows);
    product(call, kGateUp, routed.rows).forward(routed.sorted, routed.projected, call.weight(kGateUpBiases), {});
  }
  /// From the projections.
  [[nodiscard]] Tensor outputs_of(const BlockCall& call, const Routed& routed) const {
    call.backend.experts().glu(routed.activated, routed_glu(routed));
    product(call, kDown, routed.rows)
        .forward(routed.activated, routed.sorted, call.weight(kDownBiases), routed.rows.weights);
    return routed.sorted;
  }
  /// Turns the sorted rows from the outputs' gradients into those of the inputs.
  void experts_backward(const BlockCall& call, const Routed& routed, const Tensor& input) const {
    ExpertKernels& kernels = call.backend.experts();
    const auto& [rows, sorted, d_projected, activated, d_weights] = routed;
    if (spec_.has_biases) kernels.biases_backward(sorted, call.weight(kDownBiases), rows, d_weights);
    if (const Tensor& sums = call.d_weight(kDownBiases))
      kernels.add_group_sums(sums, sorted, rows.offsets, rows.weights);
    if (GroupedLinear::is_trained(call.gradients_of(kDown))) kernels.glu(activated, routed_glu(routed));
    product(call, kDown, rows).backward(activated, sorted, activated, call.gradients_of(kDown));

    kernels.glu_backward(routed_glu(routed), activated, d_weights);
    if (const Tensor& sums = call.d_weight(kGateUpBiases)) kernels.add_group_sums(sums, d_projected, rows.offsets, {});
    if (GroupedLinear::is_trained(call.gradients_of(kGateUp))) kernels.dispatch(sorted, input, rows);
    product(call, kGateUp, rows).backward(sorted, d_projected, sorted, call.gradients_of(kGateUp));
  }

  // A rank with an empty chunk runs only these two, for the other ranks' tokens.
  void forward_among_ranks(const BlockCall& call, const Tensor& input, const Tensor& out, const Tensor& addend) const {
    for (const TokenExchange& round : rounds(call)) {
      const Routed routed = gathered_routed(call, round);
      project(call, routed, round.gather_inputs(input));
      round.return_sums(out, outputs_of(call, routed), routed.rows, addend);
    }
  }
  /// `d_input` may be `d_out`.
  void backward_among_ranks(const BlockCall& call, const ExpertRows& own_rows, const Tensor& input, const Tensor& d_out,
                            const Tensor& d_input) const {
    for (const TokenExchange& round : rounds(call)) {
      const Routed routed = gathered_routed(call, round);
      const Tensor inputs = round.gather_inputs(input);
      project(call, routed, inputs);
      call.backend.experts().dispatch(routed.sorted, round.gather_gradients(d_out), routed.rows);
      call.backend.zero(routed.d_weights, Stream::compute);
      experts_backward(call, routed, inputs);
      round.return_sums(d_input, routed.sorted, routed.rows, {});
      round.return_d_weights(by_row(call[kDWeights]), own_rows, routed.d_weights, routed.rows);
    }
  }

  void routed_backward(const BlockCall& call, const ExpertRows& rows, const Tensor& x, const Tensor& d_out,
                       const Tensor& dx) const {
    const Tensor d_input = d_branch(call, hidden_size_);
    const Tensor& d_routed = before_norm(call, kAfterRouted, kRoutedOutput, d_out);
    if (communicates()) {
      call.backend.scale_add(d_input, 1, d_routed, {});  // the next norm takes its place
      backward_among_ranks(call, rows, normed(call, kBeforeRouted, x), d_input, d_input);
    } else {
      const Routed routed = own_routed(call, rows);
      call.backend.experts().dispatch(routed.sorted, d_routed, rows);
      experts_backward(call, routed, normed(call, kBeforeRouted, x));
      call.backend.experts().combine(d_input, routed.sorted, rows, {});
    }
    add_branch(call, kBeforeRouted, x, dx);
  }

  void shared_backward(const BlockCall& call, const Tensor& x, const Tensor& d_out, const Tensor& dx) const {
    ExpertKernels& kernels = call.backend.experts();
    const Tensor d_activated = d_branch(call, shared_size_);
    kernels.glu(call[kSharedActivated], shared_glu(call));
    call.linear(kSharedDown, call[kSharedActivated], {});
    call.linear_backward(kSharedDown, call[kSharedActivated], before_norm(call, kAfterShared, kSharedOutput, d_out),
                         d_activated);
    kernels.glu_backward(shared_glu(call), d_activated, call[kDGate]);
    linear_branch_backward(call, kBeforeShared, kSharedGateUp, x, call[kSharedProjected], dx);
  }

  void router_backward(const BlockCall& call, const ExpertRows& rows, const Tensor& x, const Tensor& dx) const {
    ExpertKernels& kernels = call.backend.experts();
    const Routing routing = routing_of(call);
    const Tensor d_logits = call[kDLogits].column_range(0, logits_);
    call.routers.d_score_sums ? kernels.spread_gradient(call[kDScores], call.routers.d_score_sums, counted(call))
                              : call.backend.zero(call[kDScores], Stream::compute);
    kernels.route_backward(routing, rows, {by_row(call[kDWeights]), call[kDGate], call[kDScores], d_logits});
    if (const Tensor& sums = call.d_weight(kLogitBias)) kernels.add_group_sums(sums, d_logits, {}, {});
    if (const Tensor& sums = call.d_weight(kExpertScales)) kernels.add_group_sums(sums, routing.scores, {}, {});
    linear_branch_backward(call, kBeforeRouter, kRouter, x, d_logits, dx);
  }

  ExpertsSpec spec_;
  std::int64_t hidden_size_, size_, shared_size_, experts_, top_k_;
  std::int64_t logits_;  ///< the experts', and the shared MLP's gate
  NormStyle norm_;
  Workspace workspace_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ExpertsSpec& spec, std::int64_t hidden_size, const NormStyle& norm) {
  return std::make_unique<Experts>(spec, hidden_size, norm);
}

}  // namespace dpo
