#include "src/plan/buffers.hpp"

#include "src/load/loader.hpp"

namespace dpo {
namespace {

std::int64_t lora_columns_of(const ModelSpec& model) {
  return model.adapter ? lora_columns_for(list_parameters(model.architecture, *model.adapter)) : 0;
}

std::int64_t experts_rank_of(const ModelSpec& model) { return model.adapter ? model.adapter->experts_rank() : 0; }

/// A trained model looks tokens up in its masters instead.
ParameterList stored_list(const ModelSpec& model, DType type, bool is_trained, std::int64_t slices) {
  const bool is_replaced = model.merged && model.merged->settings.saves_embedding(model.architecture);
  const bool would_round = type == DType::bfloat16 && (model.source_type != type || is_replaced);
  ParameterList list = model.parameters();
  if (would_round && !is_trained) list = with_fp32_embedding(model.architecture, std::move(list));
  return in_vocabulary_slices(model.architecture, std::move(list), slices);
}

ModelLayout adapter_layout(const ModelSpec& model, DType type, bool is_trained, std::int64_t slices) {
  const ParameterList list = list_parameters(model.architecture, *model.adapter);
  const bool would_round = type == DType::bfloat16 && !is_trained;
  return {in_vocabulary_slices(model.architecture, would_round ? with_fp32_embedding(model.architecture, list) : list,
                               slices),
          type, 0, is_trained};
}

Placement frozen_placement(const Layout& layout, const Hardware& hardware) {
  const Sharding all{Group::all, hardware.ranks};
  const bool is_sharded = layout.zero_stage == 3 && hardware.ranks > 1;
  if (!is_sharded && !layout.offload_param)
    return {all, true, false, layout.converts_once};  // each rank still reads only its share of the file
  const Sharding node{Group::node, hardware.ranks_in_node};
  return {!is_sharded ? Sharding{} : layout.shards_within_node ? node : all, false, layout.offload_param};
}

Placement trained_placement(const Layout& layout, const Hardware& hardware) {
  const bool is_sharded = layout.zero_stage == 3 && hardware.ranks > 1;
  return {layout.zero_stage == 0 ? Sharding{} : Sharding{Group::all, hardware.ranks},
          !is_sharded && !layout.offload_param, layout.offload_param};
}

}  // namespace

DecoderShape decoder_shape(const Job& job, const JobUnits& units, bool trains, const Layout& layout,
                           const Workload& workload, const Hardware& hardware) {
  const Extent wave = layout.wave(workload);
  // Enough rows that reading lm_head is a small part of the matmul's cost.
  const std::int64_t head_rows = hardware.is_gpu ? 2048 : 256;
  return {.type = job.compute_type,
          .lora_columns = units.lora_columns,
          .wave = wave,
          .chunk = layout.chunk,
          .whole = workload.largest,
          .context_ranks = layout.context_ranks(),
          .longest = workload.longest,
          .head_rows = std::min({head_rows, wave.scored, ceil_div(layout.chunk.tokens, 2)}),
          .vocabulary_slices = layout.vocabulary_slices,
          .target = {hardware.capability, hardware.threads, layout.attention, workload.typical_length},
          .experts = {units.experts_rank, job.policy.format != Format::dense || job.reference.format != Format::dense,
                      job.router_loss.weight > 0},
          .fp8 = {job.fp8.forward, trains && job.fp8.backward},
          .has_backward = trains,
          .trains_layers = trains && job.trains_all(),
          .trains_head = trains && job.trains_head(),
          .has_dropout = trains && job.dropout > 0,
          .has_dora = job.policy.has_dora() || job.reference.has_dora(),
          .saving_layers = trains ? layout.saving_layers : 0,
          .attention_layers = trains ? layout.attention_layers : 0,
          .is_selective = layout.recomputes_selectively,
          .saves_head = trains && layout.saves_head(),
          .offloads_inputs = trains && layout.offloads_activations,
          .shares_driver = layout.offload_optimizer,
          .weights_stay = trains && layout.converts_once};
}

JobUnits::JobUnits(const Job& job, std::int64_t slices)
    : layers(job.policy.architecture, slices),
      reference_layers(job.reference.architecture, slices),
      lora_columns(std::max(lora_columns_of(job.policy), lora_columns_of(job.reference))),
      experts_rank(std::max(experts_rank_of(job.policy), experts_rank_of(job.reference))),
      base(stored_list(job.policy, job.compute_type, job.trains_all(), slices), job.compute_type, lora_columns,
           job.trains_all()) {
  if (job.policy.adapter) adapter = adapter_layout(job.policy, job.compute_type, job.trains, slices);
  if (job.reference.adapter) reference_adapter = adapter_layout(job.reference, job.compute_type, false, slices);
  if (job.reference_kind == ReferenceKind::own_copy || job.reference_kind == ReferenceKind::synced) {
    const bool is_synced = job.reference_kind == ReferenceKind::synced;
    reference.emplace(stored_list(job.reference, job.compute_type, is_synced, slices), job.compute_type,
                      lora_columns_of(job.reference), is_synced);
  }
  if (job.trains) {
    const Architecture& model = job.policy.architecture;
    ParameterList list = job.trains_all() ? list_parameters(model) : list_parameters(model, *job.policy.adapter);
    trained_floats.emplace(in_vocabulary_slices(model, std::move(list), slices), DType::float32);
  }
}

bool JobUnits::dequantizes() const {
  const auto has_any = [](const ModelLayout& layout) {
    return std::ranges::any_of(layout.units,
                               [](const UnitLayout& unit) { return unit.dequantized_bytes + unit.experts_bytes > 0; });
  };
  return has_any(base) || (reference && has_any(*reference));
}

Buffers::Buffers(Arena& arena, const Job& job, const JobUnits& units, const Layout& layout, const Workload& workload,
                 const Hardware& hardware) {
  const Placement frozen = frozen_placement(layout, hardware);
  const Placement trained = trained_placement(layout, hardware);
  const bool is_synced = job.reference_kind == ReferenceKind::synced;
  const bool samples_reference = layout.samples > 0 && workload.sampling->with_reference;
  const bool has_reference =
      samples_reference || !(layout.precomputes_reference && job.reference_kind == ReferenceKind::own_copy);

  base.emplace(arena, Part::weights, units.base, job.trains_all() ? trained : frozen);
  if (units.adapter) adapter.emplace(arena, Part::weights, *units.adapter, job.trains ? trained : frozen);
  if (has_reference && units.reference) {
    reference.emplace(arena, Part::reference, *units.reference, is_synced ? trained : frozen);
  }
  if (has_reference && units.reference_adapter) {
    reference_adapter.emplace(arena, Part::reference, *units.reference_adapter, frozen);
  }
  if (job.trains) {
    const bool is_on_host = layout.offload_optimizer && layout.offload_param;
    const bool is_whole = !is_on_host && (layout.zero_stage < 2 || hardware.ranks == 1);
    gradients.emplace(arena, *units.trained_floats,
                      GradientPlacement{trained.sharding.ranks, {Group::all, hardware.ranks}, is_whole, is_on_host});
    optimizer.emplace(
        arena, *units.trained_floats, job.compute_type, trained.sharding,
        OptimizerPlacement{layout.offload_optimizer, layout.shares_update(), layout.sends_gradients_early}, is_synced);
  }

  const std::int64_t table_bytes = WaveTables::in(nullptr, layout.wave(workload)).bytes;
  wave_tables = arena.take(Part::scratch, Memory::device, DType::uint8, table_bytes);
  for (Tensor& stage : wave_stages) stage = arena.take(Part::scratch, Memory::pinned, DType::uint8, table_bytes);

  const std::int64_t mark = arena.footprint().of(Memory::device);
  const Architecture& model = job.policy.architecture;
  decoder.emplace(arena, model, units.layers, decoder_shape(job, units, job.trains, layout, workload, hardware));
  if (gradients && !gradients->placement.is_on_host) decoder->save_in_gradients(units.layers, gradients->sums);
  for (std::int64_t layer = 0; optimizer && layer < model.depth(); ++layer) {
    optimizer->lend_staging(units.layers.units_of(layer).first, decoder->idle_between_waves(layer));
  }
  if (const Architecture& other = job.reference.architecture; reference && other != model) {
    reference_decoder.emplace(arena, other, units.reference_layers,
                              decoder_shape(job, units, false, layout, workload, hardware));
  }
  if (layout.samples > 0) {
    const SamplingRoom room(*workload.sampling, layout.samples, hardware.ranks, hardware.is_gpu);
    DecoderShape shape = room.decoder_shape(decoder_shape(job, units, false, layout, workload, hardware));
    shape.weights_stay = frozen.is_resident && (layout.converts_once || !(units.dequantizes() || job.fp8.forward));
    sampling.emplace(arena, room, DecoderBuffers(arena, model, units.layers, shape));
    if (samples_reference && reference_decoder)
      sampling->reference_decoder.emplace(arena, job.reference.architecture, units.reference_layers, shape);
  }

  std::int64_t scratch_bytes = 0, stage_bytes = 0;
  const auto make_room = [&](const std::optional<StoreBuffers>& store, const ModelSpec& source) {
    if (!store) return;
    const DType loaded_type =
        source.merged || is_native(source.architecture.stored_format) ? DType::float32 : source.source_type;
    scratch_bytes =
        std::max(scratch_bytes, Loader::scratch_bytes(store->layout, store->placement.sharding, loaded_type));
    stage_bytes = std::max(stage_bytes, Loader::stage_bytes(store->layout));
  };
  make_room(base, job.policy);
  make_room(adapter, job.policy);
  make_room(reference, job.reference);
  make_room(reference_adapter, job.reference);
  loading_scratch = arena.borrow(mark, scratch_bytes);
  loading_stage = arena.take(Part::scratch, Memory::pinned, DType::uint8, stage_bytes);
}

}  // namespace dpo
