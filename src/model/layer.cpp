#include "src/model/layer.hpp"

namespace dpo {

Layer::Layer(const Pass& pass, std::int64_t index, const UnitTensors& weights)
    : pass_(pass),
      backend_(pass.backend),
      index_(index),
      weights_(weights),
      qkv_(backend_, pass.model, index, Module::qkv, weights[Module::qkv], pass.adapter),
      output_(backend_, pass.model, index, Module::output, weights[Module::output], pass.adapter),
      gate_up_(backend_, pass.model, index, Module::gate_up, weights[Module::gate_up], pass.adapter),
      down_(backend_, pass.model, index, Module::down, weights[Module::down], pass.adapter) {}

void Layer::forward(const Chunk& chunk, const Tensor& input, const LayerRecord& record, const Tensor& output) const {
  const auto masks = dropout(chunk);
  const Tensor qkv = pass_.scratch.qkv.top(input.rows);

  backend_.normalize(norm(Module::attention_norm, input, record.input_scales), record.normed_input);
  qkv_.forward(record.normed_input, pass_.model.qk_norm ? record.raw_qkv : qkv, {}, masks);
  if (pass_.model.qk_norm) {
    backend_.normalize(norm(Module::q_norm, queries_of(record.raw_qkv), record.query_scales), queries_of(qkv));
    backend_.normalize(norm(Module::k_norm, keys_of(record.raw_qkv), record.key_scales), keys_of(qkv));
    const std::int64_t width = keys_of(qkv).columns;
    backend_.convert(keys_of(qkv).column_range(width, width), keys_of(record.raw_qkv).column_range(width, width));
  }
  backend_.rotate(rotation(chunk, qkv, record.spread_qkv));
  pass_.attention.forward(attention_call(chunk, record));
  backend_.gather_rows(record.context, record.attended, chunk.tokens_of(pass_.tables.copies).column_range(0, 1));
  output_.forward(record.context, record.middle, input, masks);

  backend_.normalize(norm(Module::mlp_norm, record.middle, record.middle_scales), record.normed_middle);
  gate_up_.forward(record.normed_middle, record.gate_up, {}, masks);
  backend_.swiglu(record.activated, record.gate_up);
  if (output) {
    down_.forward(record.activated, output, record.middle, masks);
  } else {
    down_.adapt(record.activated, masks);
  }
}

void Layer::backward(const Chunk& chunk, const Tensor& input, const LayerRecord& record, const Tensor& d_hidden,
                     const UnitTensors& gradients, bool trains_below) const {
  const auto masks = dropout(chunk);
  const auto gradient_for = [&](const Tensor& x) {
    return Tensor::dense(pass_.scratch.d_input.data, x.type, x.rows, x.columns);
  };

  const Tensor d_activated = gradient_for(record.activated);
  down_.backward(record.activated, d_hidden, d_activated, gradients[Module::down], masks);
  backend_.swiglu_backward(record.gate_up, d_activated);
  const Tensor d_normed = gradient_for(input);
  gate_up_.backward(record.normed_middle, record.gate_up, d_normed, gradients[Module::gate_up], masks);
  backend_.normalize_backward(norm(Module::mlp_norm, record.middle, record.middle_scales), d_normed, d_hidden, d_hidden,
                              gradients[Module::mlp_norm].weight);

  const Tensor d_context = gradient_for(record.context);
  output_.backward(record.context, d_hidden, d_context, gradients[Module::output], masks);
  const Tensor d_attended = pass_.scratch.d_attended.top(chunk.size.attention_rows);
  const Tensor d_spread = pass_.scratch.d_spread.top(chunk.size.attention_rows);
  backend_.gather_rows(d_attended, d_context, chunk.attention_rows_of(pass_.tables.owners));
  pass_.attention.backward(attention_call(chunk, record), d_attended, d_spread);
  const Tensor d_qkv = pass_.scratch.qkv.top(input.rows);
  backend_.rotate_backward(rotation(chunk, d_qkv, d_spread));
  if (pass_.model.qk_norm) {
    backend_.normalize_backward(norm(Module::q_norm, queries_of(record.raw_qkv), record.query_scales),
                                queries_of(d_qkv), {}, queries_of(d_qkv), gradients[Module::q_norm].weight);
    backend_.normalize_backward(norm(Module::k_norm, keys_of(record.raw_qkv), record.key_scales), keys_of(d_qkv), {},
                                keys_of(d_qkv), gradients[Module::k_norm].weight);
  }
  qkv_.backward(record.normed_input, d_qkv, trains_below ? d_normed : Tensor{}, gradients[Module::qkv], masks);
  if (!trains_below) return;
  backend_.normalize_backward(norm(Module::attention_norm, input, record.input_scales), d_normed, d_hidden, d_hidden,
                              gradients[Module::attention_norm].weight);
}

Norm Layer::norm(Module module, const Tensor& input, const Tensor& scales) const {
  return {input, weights_[module].weight, scales, pass_.model.norm_epsilon};
}

Tensor Layer::queries_of(const Tensor& qkv) const {
  return qkv.column_range(0, pass_.model.heads * pass_.model.head_width);
}

Tensor Layer::keys_of(const Tensor& qkv) const {
  return qkv.column_range(queries_of(qkv).columns, pass_.model.kv_heads * pass_.model.head_width);
}

Rotation Layer::rotation(const Chunk& chunk, const Tensor& packed, const Tensor& spread) const {
  return {packed,
          spread,
          chunk.tokens_of(pass_.tables.positions),
          chunk.tokens_of(pass_.tables.copies),
          pass_.scratch.rotary_table,
          pass_.model.heads + pass_.model.kv_heads};
}

AttentionCall Layer::attention_call(const Chunk& chunk, const LayerRecord& record) const {
  return {chunk.sequence_starts, pass_.model.windows[index_], record.spread_qkv, record.attended, record.log_sums};
}

std::optional<AdapterDropout> Layer::dropout(const Chunk& chunk) const {
  if (pass_.dropout.probability == 0) return std::nullopt;
  return AdapterDropout{{chunk.tokens_of(pass_.tables.dropout_keys), pass_.dropout.seed, pass_.dropout.probability},
                        pass_.scratch.dropped};
}

}  // namespace dpo
