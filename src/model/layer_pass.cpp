#include "src/model/layer_pass.hpp"

#include <algorithm>
#include <deque>

#include "kernels/math/hash.hpp"

namespace dpo {
namespace {

/// Calls finish(start(i)) for each chunk. Where ranks share the wave, the next chunk starts in between, and so hides
/// the traffic that start() has begun.
template <typename Start, typename Finish>
void in_turn(const Wave& wave, const Start& start, const Finish& finish) {
  std::deque<decltype(start(0))> started;
  for (std::size_t next = 0; next < wave.chunks.size() || !started.empty(); started.pop_front()) {
    while (next < wave.chunks.size() && started.size() < (wave.is_shared() ? 2U : 1U)) started.push_back(start(next++));
    finish(started.front());
  }
}

}  // namespace

LayerPass::LayerPass(const Pass& pass, const Layer& layer, std::int64_t index, UnitTensors weights,
                     UnitTensors gradients)
    : pass_(pass),
      layer_(layer),
      index_(index),
      weights_(std::move(weights)),
      gradients_(std::move(gradients)),
      linears_(layer.modules().size()) {
  Arena prepared(pass.prepared_memory[index]), fp8_arena(pass.fp8_memory);
  const auto fp8 = layer.take_fp8_buffers(fp8_arena, prepared, pass.shape);
  Arena dora_arena(pass.dora_memory);
  const auto dora = pass.shape.has_dora ? take_dora_buffers(dora_arena, prepared, layer.modules(), pass.shape)
                                        : std::vector<DoraBuffers>{};
  const std::string prefix = layer_prefix(pass.model, index);
  for (int module = 0; module < std::ssize(linears_); ++module) {
    const Module& own = layer.modules()[module];
    const auto target_in = [&](const Piece& piece) { return (own.has_full_name ? "" : prefix) + target_name(piece); };
    if (own.weight.role == Role::experts && pass.adapter != nullptr)
      weights_.at(module).lora_scale = pass.adapter->scale_of(target_in(own.weight.pieces.front()));
    if (!own.is_linear()) continue;
    std::vector<AdaptedProjection> parts;
    std::int64_t first_output = 0;
    for (const Piece& piece : own.weight.pieces) {
      const std::string name = target_in(piece);
      if (pass.adapter != nullptr && pass.adapter->targets.contains(name)) {
        parts.push_back({first_output, piece.rows, pass.adapter->size_of(name).rank, pass.adapter->scale_of(name)});
      }
      first_output += piece.rows;
    }
    linears_[module].emplace(pass.backend, weights_[module], parts, math::hash(math::hash(0, index), module),
                             fp8[module], dora.empty() ? nullptr : &dora[module], pass.prepared);
  }
}

void LayerPass::forward(const Wave& wave, const LayerMemories& memories, const Tensor& input, const Tensor& output,
                        const std::function<void()>& after_chunk) const {
  in_turn(
      wave,
      [&](std::size_t i) {
        Work work = work_on(wave.chunks[i], memories[i % 2], input, /*has_passed_on=*/false);
        work.forward(0, work.first_halves());
        return work;
      },
      [&](const Work& work) {
        work.forward(work.first_halves(), work.halves(), work.chunk->tokens_of(output));
        after_chunk();
      });
}

void LayerPass::backward(const Wave& wave, const LayerMemories& memories, const Tensor& input, const Tensor& d_hidden,
                         bool trains_below) const {
  // The last piece goes first, and reads what all the others pass on.
  for (std::int64_t i = 0; i < wave.size.pieces; ++i) {
    const Work work = work_on(wave.chunks[i], memories[0], input, /*has_passed_on=*/false);
    work.forward(0, work.first_halves());
  }
  in_turn(
      wave,
      [&](std::size_t turn) {
        // Ranks that exchange tokens keep one order, and any of them may have pieces.
        const bool is_reversed = wave.size.pieces > 0 || wave.chunks[turn].expert_peers != nullptr;
        const std::size_t i = is_reversed ? wave.chunks.size() - 1 - turn : turn;
        const LayerMemory& memory = memories[i % 2];
        Work work = work_on(wave.chunks[i], memory, input, /*has_passed_on=*/true);
        if (!memory.saved.spans_wave()) {
          work.forward(0, work.halves());
        } else if (!memory.cheap.spans_wave()) {
          for (const Step& step : work.steps) step.sublayer.recompute(step.call, step.input);
        }
        work.backward(work.first_halves(), work.halves(), d_hidden, trains_below);
        return work;
      },
      [&](const Work& work) { work.backward(0, work.first_halves(), d_hidden, trains_below); });
}

std::size_t LayerPass::Work::first_halves() const {
  const auto mixer = std::ranges::find_if(steps, [](const Step& step) { return step.sublayer.block().is_mixer(); });
  return mixer == steps.end() ? 0 : 2 * (mixer - steps.begin()) + 1;
}

void LayerPass::Work::forward(std::size_t begin, std::size_t end, const Tensor& output) const {
  for (std::size_t half = begin; half < end; ++half) {
    const Step& step = steps[half / 2];
    const Tensor& next = half / 2 + 1 < steps.size() ? steps[half / 2 + 1].input : output;
    half % 2 == 0 ? step.sublayer.project(step.call, step.input)
                  : step.sublayer.forward(step.call, step.input, next.top(step.call.output_rows));
  }
}

void LayerPass::Work::backward(std::size_t begin, std::size_t end, const Tensor& d_hidden, bool trains_below) const {
  for (std::size_t half = end; half-- > begin;) {
    const Step& step = steps[half / 2];
    const Tensor d_own = chunk->tokens_of(d_hidden).top(step.input.rows);
    const bool is_wanted = half > 1 || trains_below;
    half % 2 == 0 ? step.sublayer.project_backward(step.call, step.input, d_own, is_wanted)
                  : step.sublayer.backward(step.call, d_own, is_wanted);
  }
}

LayerPass::Work LayerPass::work_on(const Chunk& chunk, const LayerMemory& memory, const Tensor& input,
                                   bool has_passed_on) const {
  const std::vector<Sublayer>& sublayers = layer_.sublayers();
  std::vector<std::vector<Tensor>> activations = layer_.activations(pass_.shape, memory, chunk);
  std::optional<LoraDropout> dropout;
  if (pass_.dropout.mask.probability > 0) {
    dropout.emplace(pass_.dropout).mask.row_keys = chunk.tokens_of(pass_.tables.dropout_keys);
  }
  const auto mixes = [](const Sublayer& sublayer) { return sublayer.block().is_mixer(); };

  std::vector<Step> all;
  all.reserve(sublayers.size());
  std::int64_t rows = chunk.tokens;
  for (int i = 0, module = 0; i < std::ssize(sublayers); module += static_cast<int>(sublayers[i++].modules().size())) {
    if (rows == 0 && !sublayers[i].block().communicates() && !(chunk.piece && mixes(sublayers[i]))) continue;
    for (Tensor& activation : activations[i]) activation = activation.top(rows);
    if (index_ + 1 == pass_.model.depth() && !chunk.is_fed_whole &&
        std::none_of(sublayers.begin() + i + 1, sublayers.end(), mixes))
      rows = chunk.completion_tokens;
    const Kept kept = pass_.kept.empty() ? Kept{} : pass_.kept[index_][i];
    const BlockCall call{pass_.backend,
                         pass_.tables,
                         pass_.shared,
                         index_,
                         chunk,
                         rows,
                         activations[i],
                         linears_,
                         weights_,
                         gradients_,
                         module,
                         dropout,
                         kept,
                         pass_.routers,
                         pass_.is_backward && memory.attention.spans_wave(),
                         pass_.is_backward || memory.saved.spans_wave(),
                         pass_.is_backward,
                         pass_.pieces,
                         has_passed_on};
    all.push_back(
        {sublayers[i], std::move(activations[i]), call, i == 0 ? chunk.tokens_of(input) : Sublayer::input_of(call)});
  }
  return {&chunk, std::move(all)};
}

}  // namespace dpo
