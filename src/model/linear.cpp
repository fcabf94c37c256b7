#include "src/model/linear.hpp"

#include "kernels/math/hash.hpp"

namespace dpo {

Linear::Linear(Backend& backend, const ModuleTensors& weights, const std::vector<AdaptedProjection>& adapted,
               std::uint64_t identity, const Fp8Buffers& fp8, const DoraBuffers* dora, Prepared prepared)
    : backend_(backend),
      weight_(weights.weight),
      bias_(weights.bias),
      identity_(identity),
      fp8_(fp8),
      forward_(fp8.tokens, fp8.weight, prepared.forward),
      backward_(fp8.tokens, fp8.transposed_weight, prepared.backward) {
  if (adapted.empty()) return;
  scale_ = adapted.front().scale;
  adapter_ = {weight_, weights.lora_a, weights.lora_b, round_up(weights.lora_a.rows, kFp8Terms)};
  std::int64_t first_rank = 0, first_of_b = 0;
  for (const AdaptedProjection& own : adapted) {
    adapter_.parts[parts_++] = {own.first_output, own.outputs, first_rank, own.rank, first_of_b, own.scale / scale_};
    first_rank += own.rank;
    first_of_b += own.outputs * own.rank;
    has_one_scale_ &= own.scale == scale_;
  }
  if (weights.magnitudes) dora_.emplace(backend, adapter_, *dora);
  if (prepared.forward) return;
  backend_.place_adapter(adapter_);
  if (dora_) dora_->measure_rows(scale_, weights.magnitudes);
}

Tensor Linear::lora_columns_of(const Tensor& tensor) const {
  return tensor.column_range(tensor.columns, adapter_.columns);
}
Tensor Linear::placed_a() const { return weight_.row_range(weight_.rows, adapter_.columns); }
Tensor Linear::widened(const Tensor& tensor) const { return tensor.column_range(0, tensor.columns + adapter_.columns); }
Tensor Linear::columns_of(const Tensor& lora_columns, int part) const {
  return lora_columns.column_range(adapter_.parts[part].first_rank, adapter_.parts[part].rank);
}
Tensor Linear::rows_of(const Tensor& a, int part) const {
  return a.row_range(adapter_.parts[part].first_rank, adapter_.parts[part].rank);
}

Tensor Linear::weight_of(int part) const {
  return weight_.row_range(adapter_.parts[part].first_output, adapter_.parts[part].outputs);
}
Tensor Linear::outputs_of(const Tensor& y, int part) const {
  return y.column_range(adapter_.parts[part].first_output, adapter_.parts[part].outputs);
}

LoraDropout Linear::dropout_of(const std::optional<LoraDropout>& dropout, int part) const {
  LoraDropout own = dropout.value_or(LoraDropout{});
  own.mask.seed = math::hash(own.mask.seed, identity_ + part);
  return own;
}

void Linear::pad(const Tensor& lora_columns) const {
  backend_.zero(lora_columns.column_range(adapter_.a.rows, adapter_.columns - adapter_.a.rows), Stream::compute);
}

void Linear::adapter_forward(const Tensor& x, const std::optional<LoraDropout>& dropout) const {
  if (parts_ == 0) return;
  const Tensor t = lora_columns_of(x);
  if (!dropout) return backend_.matmul({t, plain(x), transposed(placed_a()), scale_});
  pad(t);
  for (int part = 0; part < parts_; ++part) {
    backend_.thin_products({.wide = x,
                            .dropout = dropout_of(dropout, part),
                            .narrowed = columns_of(t, part),
                            .factor = transposed(rows_of(placed_a(), part)),
                            .scale = scale_});
  }
}

Tensor Linear::scaled_product(const Tensor& x, const std::optional<LoraDropout>& dropout) const {
  const Tensor z = dropout ? dora_->dropped_product(x.rows) : dora_->product(x.rows);
  if (!dropout) {
    backend_.matmul({z, plain(widened(x)), transposed(widened(weight_))});
    return z;
  }
  backend_.matmul({z, plain(lora_columns_of(x)), transposed(lora_columns_of(weight_))});
  for (int part = 0; part < parts_; ++part) {
    const Tensor own = outputs_of(z, part), dropped = dropout->room_for(x);
    backend_.drop(dropped, x, {}, dropout_of(dropout, part).mask);
    backend_.matmul({own, plain(dropped), transposed(weight_of(part)), 1, own});
  }
  return z;
}

Matmul Linear::forward_product(const Tensor& x, const Tensor& y, const Tensor& addend) const {
  Matmul matmul{y, plain(widened(x)), transposed(widened(weight_)), 1, addend, bias_};
  if (dora_) matmul = {dora_->product(x.rows), matmul.left, matmul.right};
  return forward_.rounded(backend_, matmul, adapter_.columns);
}

void Linear::forward(const Tensor& x, const Tensor& y, const Tensor& addend,
                     const std::optional<LoraDropout>& dropout) const {
  adapter_forward(x, dropout);
  if (!y) return;
  const Matmul matmul = forward_product(x, y, addend);
  backend_.matmul(matmul);
  if (dora_) dora_->forward(y, matmul.out, dropout ? scaled_product(x, dropout) : matmul.out, bias_, addend);
}

void Linear::forward_glu(const Tensor& x, const Tensor& y, const Glu& glu, const Tensor& out, bool keeps,
                         const std::optional<LoraDropout>& dropout) const {
  forward(x, dora_ ? y : Tensor{}, {}, dropout);
  dora_ ? backend_.glu(out, glu) : backend_.matmul_glu(forward_product(x, y, {}), glu, out, keeps);
}

void Linear::weight_backward(const Tensor& x, const Tensor& dy, const Tensor& d_weight) const {
  Matmul matmul{d_weight, transposed(dy), plain(x), 1, d_weight};
  if (fp8_.transposed_x) {
    matmul.left = fp8_.transposed_dy.left(backend_, matmul.left);
    matmul.right = fp8_.transposed_x.right(backend_, matmul.right);
  }
  backend_.matmul(matmul);
}

void Linear::adapter_backward(const Tensor& x, const Tensor& dy, const ModuleTensors& gradients,
                              const std::optional<LoraDropout>& dropout) const {
  const Tensor dt = lora_columns_of(dy);
  pad(dt);
  const bool is_one_matmul = !dropout && has_one_scale_;
  for (int part = 0; part < parts_; ++part) {
    const LoraPart& own = adapter_.parts[part];
    const Tensor d_b =
        Tensor::dense(gradients.lora_b.row<float>(own.first_of_b), DType::float32, own.outputs, own.rank);
    backend_.thin_products({.wide = outputs_of(dy, part),
                            .narrowed = columns_of(dt, part),
                            .factor = plain(columns_of(lora_columns_of(weight_of(part)), part)),
                            .scale = scale_,
                            .sums = plain(d_b),
                            .thin = columns_of(lora_columns_of(x), part)});
    if (is_one_matmul) continue;
    backend_.thin_products({.wide = x,
                            .dropout = dropout_of(dropout, part),
                            .sums = transposed(rows_of(gradients.lora_a, part)),
                            .thin = columns_of(dt, part),
                            .gain = own.gain});
  }
  const Tensor& d_a = gradients.lora_a;
  if (is_one_matmul) backend_.matmul({d_a, transposed(dt.column_range(0, d_a.rows)), plain(x), 1, d_a});
}

Tensor Linear::add_gradients(const Tensor& x, const Tensor& dy, const ModuleTensors& gradients,
                             const std::optional<LoraDropout>& dropout) const {
  if (gradients.weight) weight_backward(x, dy, gradients.weight);
  if (gradients.bias) backend_.add_column_sums(gradients.bias, dy);
  const Tensor dz = dora_ ? dora_->backward(dy, scaled_product(x, dropout), gradients.magnitudes) : dy;
  if (parts_ > 0) adapter_backward(x, dz, gradients, dropout);
  return dz;
}

Matmul Linear::backward_product(const Tensor& dy, const Tensor& dx, bool has_adapter) const {
  const std::int64_t terms = weight_.rows + (has_adapter ? adapter_.columns : 0);
  return backward_.rounded(backend_, {dx, plain(dy.column_range(0, terms)), plain(weight_.top(terms))}, 0);
}

void Linear::backward(const Tensor& x, const Tensor& dy, const Tensor& dx, const ModuleTensors& gradients,
                      const std::optional<LoraDropout>& dropout) const {
  const Tensor dz = add_gradients(x, dy, gradients, dropout);
  if (!dx) return;
  if (!dropout) return backend_.matmul(backward_product(dz, dx, /*has_adapter=*/true));
  if (dora_) dora_->keep_excess(dy);
  backend_.matmul(backward_product(dy, dx, /*has_adapter=*/false));  // a mask keeps the adapter's share apart
  for (int part = 0; part < parts_; ++part) {
    const LoraDropout own = dropout_of(dropout, part);
    backend_.add_dropped_product(dx, columns_of(lora_columns_of(dz), part), rows_of(placed_a(), part), own);
    if (dora_) backend_.add_dropped_product(dx, outputs_of(dz, part), weight_of(part), own);
  }
}

void Linear::backward_glu(const Tensor& x, const Tensor& dy, const Tensor& dx, const Glu& glu,
                          const ModuleTensors& gradients, const std::optional<LoraDropout>& dropout) const {
  if (dropout && parts_ > 0) {
    backward(x, dy, dx, gradients, dropout);
    return backend_.glu_backward(glu, dx, glu.gate, glu.up);
  }
  backend_.matmul_glu_backward(backward_product(add_gradients(x, dy, gradients, {}), dx, /*has_adapter=*/true), glu);
}

}  // namespace dpo
