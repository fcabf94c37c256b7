#include "src/train/models.hpp"

#include "mpi/watchdog.hpp"
#include "src/load/loader.hpp"

namespace dpo {
namespace {

void load_frozen(const Loader& loader, WeightStore& store, const WeightSource& source) {
  store.begin_change();
  for (int unit = 0; unit < store.units(); ++unit) {
    loader.load(store.layout().units[unit], source, store.placement(unit).sharding.group, store.shard(unit));
    store.publish(unit, Stream::compute);
  }
}

void load_floats(const Loader& loader, OptimizerState& state, StateKind kind, const WeightSource& source) {
  state.load(
      kind, [&](const UnitLayout& unit, Group group, const Tensor& shard) { loader.load(unit, source, group, shard); });
}

/// A new DoRA adapter's magnitudes are the norms of the rows as the model reads them, so that it changes nothing yet.
void start_magnitudes(Backend& backend, WeightStore& base, const ModuleSet& targets, OptimizerState& state,
                      const Tensor& scratch) {
  for (int unit = 0; unit < base.units(); ++unit) {
    const UnitTensors weights = base.acquire(unit);
    const std::vector<StoredParameter>& trained = state.layout().units[unit].parameters;
    for (const StoredParameter& stored : base.layout().units[unit].parameters) {
      const int module = stored.parameter.module;
      const auto magnitudes = std::ranges::find_if(trained, [&](const StoredParameter& own) {
        return own.parameter.module == module && own.parameter.member == &ModuleTensors::magnitudes;
      });
      if (stored.parameter.role != Role::linear || magnitudes == trained.end()) continue;
      const Tensor measured = Tensor::dense(scratch.data, DType::float32, stored.matrix.rows);
      std::vector<float> norms(measured.rows);
      backend.measure_rows({measured}, {weights[module].weight});
      backend.copy(Tensor::dense(norms.data(), DType::float32, measured.rows), measured, Stream::compute);
      backend.synchronize(Stream::compute);
      std::int64_t row = 0, first = magnitudes->matrix_offset / size_of(DType::float32);
      for (const Piece& piece : stored.parameter.pieces) {
        if (targets.contains(module_name(piece.name))) {
          state.store_held(StateKind::masters, unit, first, std::span(norms).subspan(row, piece.rows));
          first += piece.rows;
        }
        row += piece.rows;
      }
    }
    base.release(unit);
  }
}

WeightStore* pointer_to(std::optional<WeightStore>& store) { return store ? &*store : nullptr; }
const Adapter* adapter_of(const ModelSpec& model) { return model.adapter ? &*model.adapter : nullptr; }

}  // namespace

Models::Models(const RankContext& context, const Job& job, const Buffers& buffers, const Sources& sources,
               const AdamSettings& adam)
    : job_(job) {
  const Watchdog::Reading reading;
  const Loader loader(context, buffers.loading_scratch, buffers.loading_stage);
  const bool is_synced = job.reference_kind == ReferenceKind::synced;
  const auto make = [&](std::optional<WeightStore>& store, const std::optional<StoreBuffers>& memory,
                        const WeightSource& source, bool is_frozen) {
    if (!memory) return;
    store.emplace(context, *memory);
    if (is_frozen) load_frozen(loader, *store, source);
  };
  make(base_, buffers.base, sources.policy.base, !job.trains_all());
  make(adapter_, buffers.adapter, sources.policy.adapter, !job.trains);
  make(reference_, buffers.reference, sources.reference.base, !is_synced);
  make(reference_adapter_, buffers.reference_adapter, sources.reference.adapter, true);

  if (job.trains) {
    gradients_.emplace(context, *buffers.gradients);
    optimizer_.emplace(context, *buffers.optimizer, adam, *gradients_, job.trains_all() ? *base_ : *adapter_,
                       is_synced ? &*reference_ : nullptr);
    load_floats(loader, optimizer_->state(), StateKind::masters,
                job.trains_all() ? sources.policy.base : sources.policy.adapter);
    if (job.policy.has_dora() && job.policy.adapter_folder.empty())
      start_magnitudes(context.backend, *base_, job.policy.adapter->targets, optimizer_->state(),
                       buffers.loading_scratch);
    if (is_synced) load_floats(loader, optimizer_->state(), StateKind::average, sources.reference.base);
    optimizer_->publish();
  }
  context.backend.zero(buffers.loading_scratch, Stream::compute);  // the decoders get it as it was allocated
}

ModelWeights Models::policy() { return ModelWeights(*base_, pointer_to(adapter_), adapter_of(job_.policy)); }

ModelWeights Models::reference() {
  if (job_.reference_kind == ReferenceKind::none) return policy();
  return ModelWeights(job_.reference_kind == ReferenceKind::shared_base ? *base_ : reference_.value(),
                      pointer_to(reference_adapter_), adapter_of(job_.reference));
}

}  // namespace dpo
