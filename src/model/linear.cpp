#include "src/model/linear.hpp"

#include "kernels/math/hash.hpp"

namespace dpo {

Linear::Linear(Backend& backend, const ModuleTensors& weights, const std::vector<AdaptedProjection>& adapted,
               std::uint64_t identity, const Fp8Buffers& fp8, const DoraBuffers* dora, bool is_placed)
    : backend_(backend), weight_(weights.weight), bias_(weights.bias), identity_(identity), fp8_(fp8) {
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
  if (!is_placed) backend_.place_adapter(adapter_);
  if (weights.magnitudes) dora_.emplace(backend, adapter_, scale_, weights.magnitudes, *dora);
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

Dropout Linear::mask_of(const LoraDropout& dropout, int part) const {
  return {dropout.mask.row_keys, math::hash(dropout.mask.seed, identity_ + part), dropout.mask.probability};
}

Tensor Linear::drop(const Tensor& x, const LoraDropout& dropout, int part) const {
  const Tensor dropped = Tensor::dense(dropout.scratch.data, x.type, x.rows, x.columns);
  backend_.drop(dropped, x, {}, mask_of(dropout, part));
  return dropped;
}

void Linear::adapter_forward(const Tensor& x, const std::optional<LoraDropout>& dropout) const {
  if (parts_ == 0) return;
  const Tensor t = lora_columns_of(x);
  if (!dropout) return backend_.matmul({t, plain(x), transposed(placed_a()), scale_});
  backend_.zero(t, Stream::compute);  // the columns that pad it
  for (int part = 0; part < parts_; ++part) {
    backend_.matmul(
        {columns_of(t, part), plain(drop(x, *dropout, part)), transposed(rows_of(placed_a(), part)), scale_});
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
    const Tensor own = outputs_of(z, part);
    backend_.matmul({own, plain(drop(x, *dropout, part)), transposed(weight_of(part)), 1, own});
  }
  return z;
}

void Linear::forward(const Tensor& x, const Tensor& y, const Tensor& addend,
                     const std::optional<LoraDropout>& dropout) const {
  adapter_forward(x, dropout);
  if (!y) return;
  Matmul matmul{y, plain(widened(x)), transposed(widened(weight_)), 1, addend, bias_};
  if (dora_) matmul = {dora_->product(x.rows), matmul.left, matmul.right};
  forward_.matmul(backend_, matmul, adapter_.columns);
  if (dora_) dora_->forward(y, matmul.out, dropout ? scaled_product(x, dropout) : matmul.out, bias_, addend);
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
  backend_.matmul({dt, plain(dy), plain(lora_columns_of(weight_)), scale_});
  const bool is_one_matmul = !dropout && has_one_scale_;
  for (int part = 0; part < parts_; ++part) {
    const LoraPart& own = adapter_.parts[part];
    const Tensor d_b =
        Tensor::dense(gradients.lora_b.row<float>(own.first_of_b), DType::float32, own.outputs, own.rank);
    backend_.matmul({d_b, transposed(outputs_of(dy, part)), plain(columns_of(lora_columns_of(x), part)), 1, d_b});
    if (is_one_matmul) continue;
    const Tensor d_a = rows_of(gradients.lora_a, part);
    backend_.matmul(
        {d_a, transposed(columns_of(dt, part)), plain(dropout ? drop(x, *dropout, part) : x), own.gain, d_a});
  }
  const Tensor& d_a = gradients.lora_a;
  if (is_one_matmul) backend_.matmul({d_a, transposed(dt.column_range(0, d_a.rows)), plain(x), 1, d_a});
}

void Linear::backward(const Tensor& x, const Tensor& dy, const Tensor& dx, const ModuleTensors& gradients,
                      const std::optional<LoraDropout>& dropout) const {
  if (gradients.weight) weight_backward(x, dy, gradients.weight);
  if (gradients.bias) backend_.add_column_sums(gradients.bias, dy);
  const Tensor dz = dora_ ? dora_->backward(dy, scaled_product(x, dropout), gradients.magnitudes) : dy;
  if (parts_ > 0) adapter_backward(x, dz, gradients, dropout);
  if (!dx) return;
  if (dora_ && dropout) dora_->keep_excess(dy);
  const std::int64_t terms = weight_.rows + (dropout ? 0 : adapter_.columns);  // a mask keeps the adapter's share apart
  backward_.matmul(backend_, {dx, plain((dropout ? dy : dz).column_range(0, terms)), plain(weight_.top(terms))}, 0);
  for (int part = 0; dropout && part < parts_; ++part) {
    const Tensor unmasked = Tensor::dense(dropout->scratch.data, dx.type, dx.rows, dx.columns);
    backend_.matmul({unmasked, plain(columns_of(lora_columns_of(dz), part)), plain(rows_of(placed_a(), part))});
    if (dora_) backend_.matmul({unmasked, plain(outputs_of(dz, part)), plain(weight_of(part)), 1, unmasked});
    backend_.drop(dx, unmasked, dx, mask_of(*dropout, part));
  }
}

}  // namespace dpo
