#include "src/model/blocks/deltanet.hpp"

#include "src/model/blocks/block.hpp"

namespace dpo {
namespace {

class GatedDeltaNet final : public Block {
 public:
  GatedDeltaNet(const DeltaNetSpec& spec, std::int64_t hidden_size, float epsilon)
      : spec_(spec),
        hidden_size_(hidden_size),
        norm_{epsilon, /*offset=*/0},
        keys_(spec.key_heads * spec.key_size),
        values_(spec.value_heads * spec.value_size) {}

  enum Modules : std::uint8_t { kInput, kOutput, kConvolution, kALog, kDtBias, kNorm };
  [[nodiscard]] std::vector<Module> modules() const override {
    const std::int64_t channels = spec_.channels(), heads = spec_.value_heads, width = spec_.convolution_width;
    // The narrow projections come last, so that the others' rows stay aligned.
    return {linear_module({{"linear_attn.in_proj_qkv", channels},
                           {"linear_attn.in_proj_z", values_},
                           {"linear_attn.in_proj_b", heads},
                           {"linear_attn.in_proj_a", heads}},
                          hidden_size_, false),
            linear_module({{"linear_attn.out_proj", hidden_size_}}, values_, false),
            {{Role::small, {{"linear_attn.conv1d.weight", channels, {channels, 1, width}}}, width}},
            vector_module(Role::small, "linear_attn.A_log", heads, Start::zeros),
            vector_module(Role::norm, "linear_attn.dt_bias", heads, Start::zeros),
            norm_module("linear_attn.norm", spec_.value_size, norm_)};
  }

  enum Activations : std::uint8_t {
    kProjected,
    kConvolved,
    kMixed,
    kScales,
    kNormed,
    kGated,
    kDProjected,
    kDConvolved,
    kDValues
  };
  [[nodiscard]] std::vector<Activation> activations() const override {
    const std::int64_t projected = spec_.channels() + values_ + 2 * spec_.value_heads;
    return {{Lifetime::saved, projected, Cells::with_lora_columns},
            {Lifetime::cheap, spec_.channels()},
            {Lifetime::saved, values_},
            {Lifetime::cheap, spec_.value_heads, Cells::floats},
            {Lifetime::cheap, values_},
            {Lifetime::cheap, values_, Cells::with_lora_columns},
            {Lifetime::gradient, projected, Cells::with_lora_columns},
            {Lifetime::gradient, spec_.channels()},
            {Lifetime::gradient, values_}};  // of kGated, then of kNormed, then of kMixed
  }

  [[nodiscard]] BlockCost cost() const override {
    const auto moved = static_cast<double>(2 * spec_.channels() + 5 * values_);
    // A token reads its head's state twice, and adds to it.
    return {.operations = static_cast<double>(6 * spec_.key_size * values_),
            .values_moved = 2 * moved,
            .values_recomputed = moved};
  }

  [[nodiscard]] bool is_mixer() const override { return true; }
  [[nodiscard]] BlockMemory memory(const DecoderShape& shape) const override {
    return {.workspace = deltanet_bytes(kernel_shape(shape)),
            .pieces = {.state_floats = spec_.kept_floats(),
                       .summary_floats = spec_.last_inputs() + spec_.summary_floats()}};
  }

  [[nodiscard]] BlockKeeps keeps() const override { return {.sequence_floats = spec_.kept_floats()}; }

  void start(Backend& backend, const DecoderShape& shape, const Tensor& /*constants*/,
             const Tensor& workspace) override {
    kernel_ = backend.make_deltanet(kernel_shape(shape), workspace);
  }

  [[nodiscard]] std::optional<int> input_module() const override { return kInput; }

  void project(const BlockCall& call, const Tensor& x) const override {
    call.linear(kInput, x, call[kProjected]);
    const auto mix = [&](const Carry& carry) {
      kernel_->convolve(convolution(call, carry), call[kConvolved]);
      kernel_->delta_rule(rule(call, carry), call[kMixed]);
    };
    if (call.kept.states) {
      kernel_->advance(convolution(call, {}), call[kConvolved], rule(call, {}),
                       {call.kept.states, call.chunk.kept_slots}, call[kMixed]);
    } else if (!call.chunk.piece || call.has_passed_on) {
      if (x.rows > 0) mix(carry_of(call));
    } else if (is_shared(call)) {
      send_summaries(call, *call.chunk.piece);
    } else {
      call.pieces->relay_state(*call.chunk.piece, whole_state([&](float* end, const float* start) {
        mix({start, end});
      }));
    }
  }

  void forward(const BlockCall& call, const Tensor& x, const Tensor& out, const Tensor& addend) const override {
    if (is_shared(call) && !call.has_passed_on) {
      const Carry carry = carry_of(call);
      if (x.rows > 0) kernel_->delta_rule(rule(call, carry), call[kMixed]);
    }
    call.linear(kOutput, gate(call), out, addend);
  }

  void recompute(const BlockCall& call, const Tensor& x) const override {
    call.linear(kInput, x, {});
    if (x.rows > 0) kernel_->convolve(convolution(call, carry_of(call)), call[kConvolved]);
    call.linear(kOutput, gate(call), {});
  }

  void backward(const BlockCall& call, const Tensor& x, const Tensor& d_out, const Tensor& /*dx*/) const override {
    const std::int64_t rows = call.output_rows;
    const Tensor& d_values = call[kDValues];
    const Projected d = projected(call[kDProjected]);
    call.linear_backward(kOutput, call[kGated].top(rows), d_out, d_values.top(rows));
    call.backend.zero(d_values.row_range(rows, x.rows - rows), Stream::compute);
    call.backend.glu_backward(gated(call), d_values, d.z, d_values);
    call.backend.normalize_backward(norm(call), d_values, {}, d_values, call.d_weight(kNorm));
    if (!is_shared(call)) return;
    const SequencePiece& piece = *call.chunk.piece;
    const Relay relay = rule_state();
    call.pieces->await(piece);
    if (x.rows > 0)
      kernel_->summarize_backward(rule(call, {}), rule_gradients(call), relay.summary.of(call.pieces->summary(piece)));
    call.pieces->relay_state_back(piece, relay);
  }

  void project_backward(const BlockCall& call, const Tensor& x, const Tensor& dx) const override {
    const auto mix_backward = [&](const Carry& carry) {
      kernel_->delta_rule_backward(rule(call, carry), rule_gradients(call));
      convolve_backward(call, carry);
    };
    if (!call.chunk.piece) {
      mix_backward({});
    } else if (is_shared(call)) {
      mix_shared_backward(call, *call.chunk.piece);
    } else {
      call.pieces->relay_state_back(*call.chunk.piece, whole_state([&](float* end, const float* start) {
        mix_backward({.before = carry_of(call).before, .d_after = start, .d_before = end});
      }));
    }
    call.linear_backward(kInput, x, call[kDProjected], dx);
  }

 private:
  struct Projected {
    Tensor qkv, z, b, a;
  };

  [[nodiscard]] DeltaNetShape kernel_shape(const DecoderShape& shape) const {
    return {spec_,
            shape.type,
            shape.chunk.tokens,
            shape.chunk.segments(),
            shape.has_backward,
            shape.target.capability > 0,
            shape.target.threads};
  }

  [[nodiscard]] Projected projected(const Tensor& all) const {
    const std::int64_t channels = spec_.channels(), heads = spec_.value_heads;
    return {all.column_range(0, channels), all.column_range(channels, values_),
            all.column_range(channels + values_, heads), all.column_range(channels + values_ + heads, heads)};
  }
  [[nodiscard]] Tensor queries_of(const Tensor& qkv) const { return qkv.column_range(0, keys_); }
  [[nodiscard]] Tensor keys_of(const Tensor& qkv) const { return qkv.column_range(keys_, keys_); }
  [[nodiscard]] Tensor values_of(const Tensor& qkv) const { return qkv.column_range(2 * keys_, values_); }

  static bool is_shared(const BlockCall& call) { return call.chunk.piece && call.chunk.piece->is_shared(); }
  /// What the piece has been relayed. Later work waits for it.
  static Carry carry_of(const BlockCall& call) {
    const auto& piece = call.chunk.piece;
    if (!piece) return {};
    call.pieces->await(*piece);
    return {.before = call.pieces->state_before(*piece).row<float>(),
            .d_after = call.pieces->d_state_after(*piece).row<float>()};
  }

  /// On one rank the state crosses a piece in the `work` itself.
  template <typename Work>
  [[nodiscard]] Relay whole_state(const Work& work) const {
    return {.state = {0, spec_.kept_floats()},
            .cross = [work](const Tensor& end, const Tensor& start, std::int64_t /*rows*/, Stream /*stream*/) {
              work(end.row<float>(), start.row<float>());
            }};
  }
  [[nodiscard]] Relay rule_state() const {
    return {{spec_.last_inputs(), spec_.state_floats()},
            {spec_.last_inputs(), spec_.summary_floats()},
            [this](const Tensor& end, const Tensor& start, std::int64_t /*rows*/, Stream stream) {
              kernel_->follow(end, start, stream);
            }};
  }
  /// The convolution's last inputs are the piece's own, unless it is so short that older ones remain.
  [[nodiscard]] Relay convolution_state(Backend& backend, bool is_back) const {
    const RowRange all{0, spec_.last_inputs()};
    return {all, all, [=, this, &backend](const Tensor& end, const Tensor& start, std::int64_t rows, Stream stream) {
              const std::int64_t gone = rows * spec_.channels();
              if (gone >= all.count) return;
              const RowRange older{0, all.count - gone}, newer{gone, older.count};
              backend.blend((is_back ? newer : older).of(end), 1, (is_back ? older : newer).of(start), 1, stream);
            }};
  }

  /// The rule's summary reads the convolution, so the members first wait for each other's last few inputs.
  void send_summaries(const BlockCall& call, const SequencePiece& piece) const {
    const Tensor summary = call.pieces->summary(piece);
    const bool has_rows = call.chunk.tokens > 0;
    if (has_rows) kernel_->convolve(convolution(call, {.after = summary.row<float>()}), {});
    call.pieces->relay_state(piece, convolution_state(call.backend, /*is_back=*/false));
    const Carry carry = carry_of(call);
    const Relay relay = rule_state();
    if (has_rows) {
      kernel_->convolve(convolution(call, carry), call[kConvolved]);
      kernel_->summarize(rule(call, {}), relay.summary.of(summary));
    }
    call.pieces->relay_state(piece, relay);
  }

  void mix_shared_backward(const BlockCall& call, const SequencePiece& piece) const {
    const Carry carry = carry_of(call);
    const bool has_rows = call.chunk.tokens > 0;
    if (has_rows) {
      kernel_->delta_rule_backward(rule(call, carry), rule_gradients(call));
      const Carry own{.before = carry.before, .d_before = call.pieces->summary(piece).row<float>()};
      kernel_->convolve_backward(convolution(call, own), call[kDConvolved], {}, {});
    }
    call.pieces->relay_state_back(piece, convolution_state(call.backend, /*is_back=*/true));
    call.pieces->await(piece);
    if (has_rows) convolve_backward(call, carry);
  }

  void convolve_backward(const BlockCall& call, const Carry& carry) const {
    kernel_->convolve_backward(convolution(call, carry), call[kDConvolved], projected(call[kDProjected]).qkv,
                               call.d_weight(kConvolution));
  }
  [[nodiscard]] DeltaRuleGradients rule_gradients(const BlockCall& call) const {
    const Tensor& d_qkv = call[kDConvolved];
    const Projected d = projected(call[kDProjected]);
    return {call[kDValues],       queries_of(d_qkv),     keys_of(d_qkv), values_of(d_qkv), d.a, d.b,
            call.d_weight(kALog), call.d_weight(kDtBias)};
  }

  static SegmentTable segments(const BlockCall& call, const Carry& carry) {
    return {call.chunk.segments, call.chunk.device_segments, carry};
  }
  [[nodiscard]] Convolution convolution(const BlockCall& call, const Carry& carry) const {
    return {segments(call, carry), projected(call[kProjected]).qkv, call.weight(kConvolution)};
  }
  [[nodiscard]] DeltaRuleInputs rule(const BlockCall& call, const Carry& carry) const {
    const Projected raw = projected(call[kProjected]);
    const Tensor& qkv = call[kConvolved];
    return {segments(call, carry.from(spec_.last_inputs())),
            queries_of(qkv),
            keys_of(qkv),
            values_of(qkv),
            raw.a,
            raw.b,
            call.weight(kALog),
            call.weight(kDtBias)};
  }
  [[nodiscard]] Norm norm(const BlockCall& call) const {
    return {call[kMixed], call.weight(kNorm), call[kScales], norm_.epsilon};
  }
  [[nodiscard]] Glu gated(const BlockCall& call) const {
    return {Gate::silu, projected(call[kProjected]).z, call[kNormed]};
  }

  /// What the output projection reads.
  [[nodiscard]] Tensor gate(const BlockCall& call) const {
    call.backend.normalize(norm(call), call[kNormed]);
    call.backend.glu(call[kGated].top(call.output_rows), gated(call));
    return call[kGated].top(call.output_rows);
  }

  DeltaNetSpec spec_;
  std::int64_t hidden_size_;
  NormStyle norm_;
  std::int64_t keys_, values_;  ///< columns, of all heads
  std::unique_ptr<DeltaNet> kernel_;
};

}  // namespace

std::unique_ptr<Block> make_block(const DeltaNetSpec& spec, std::int64_t hidden_size, const NormStyle& norm) {
  return std::make_unique<GatedDeltaNet>(spec, hidden_size, norm.epsilon);
}

}  // namespace dpo
