// cuDNN for the long segments, with each prefix computed once. The builtin kernels take the short ones, which would
// leave most of a slot empty. In the backward every part uses the merged out and lse, so the parts' gradients just add.

#include <algorithm>
#include <vector>

#include "kernels/cuda/attention/attention.hpp"
#include "kernels/cuda/attention/cudnn_graphs.hpp"
#include "kernels/cuda/check.hpp"
#include "kernels/math/numbers.hpp"

namespace dpo::cuda {
namespace {

using math::BFloat16;

constexpr int kThreads = 128;
constexpr int kLongestOverShort = 8;

struct Rows {
  [[nodiscard]] DPO_HOST_DEVICE int end() const { return first + count; }
  /// Into the fewest runs of at most so many, which is a multiple of 128. They are about equal.
  [[nodiscard]] std::vector<Rows> cut(std::int64_t most) const {
    std::vector<Rows> runs;
    for (int next = first; next < end(); next = runs.back().end()) {
      const int left = end() - next;
      runs.push_back({next, std::min<int>(left, round_up(ceil_div(left, ceil_div(left, most)), 128))});
    }
    return runs;
  }

  bool operator==(const Rows&) const = default;

  int first, count;
};

struct Slot {
  Rows queries, keys;
};

/// One call of cuDNN. It reaches the device as a kernel's argument, which waits for nothing.
struct Batch {
  Part part;
  int count = 0;
  Slot slots[CudnnSizes::kMostSlots];
};

/// `held_rows` is the distance between slots in `out`, or 0 if they are where their queries are.
__global__ void describe_kernel(const __grid_constant__ Batch batch, SlotTable* table, AttentionCall call,
                                int held_rows) {
  const int index = threadIdx.x;
  Slot slot = batch.slots[min(index, batch.count - 1)];
  if (index >= batch.count) slot = {{slot.queries.end(), 0}, {slot.keys.end(), 0}};
  table->q[index] = slot.queries.first * call.q.stride;
  table->k[index] = slot.keys.first * call.k.stride;
  table->v[index] = slot.keys.first * call.v.stride;
  table->out[index] = (held_rows > 0 ? min(index, batch.count) * held_rows : slot.queries.first) * call.out.stride;
  table->queries[index] = slot.queries.count;
  table->keys[index] = slot.keys.count;
}

enum class LseMove : std::uint8_t { to_padded, from_padded, merge_padded };

/// Between the packed lse that a layer keeps and cuDNN's padded one. The grid is (queries, heads, slots).
__global__ void lse_kernel(const __grid_constant__ Batch batch, Tensor packed, float* padded, LseMove move) {
  const Rows rows = batch.slots[blockIdx.z].queries;
  const int query = blockIdx.x * kThreads + threadIdx.x;
  float& theirs = padded[(std::int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x * kThreads + query];
  float* ours = packed.row<float>(rows.first + query) + blockIdx.y;
  if (move == LseMove::to_padded) {
    theirs = query < rows.count ? *ours : 0;
  } else if (query < rows.count) {
    *ours = move == LseMove::from_padded ? theirs : fmaxf(*ours, theirs) + log1pf(expf(-fabsf(*ours - theirs)));
  }
}

/// Mixes an unmasked part's out, which is `held`, into the others'. The grid is (queries, slots).
__global__ void merge_kernel(const __grid_constant__ Batch batch, Tensor out, Tensor lse, Tensor held,
                             const float* held_lse, int held_rows) {
  const Rows rows = batch.slots[blockIdx.y].queries;
  const int query = blockIdx.x, heads = lse.columns, size = out.columns / heads;
  if (query >= rows.count) return;
  for (int column = threadIdx.x * 8; column < out.columns; column += kThreads * 8) {
    const int head = column / size;
    const float theirs = held_lse[(std::int64_t{blockIdx.y} * heads + head) * held_rows + query];
    const float share = 1 / (1 + __expf(lse.row<float>(rows.first + query)[head] - theirs));
    BFloat16* at = out.row<BFloat16>(rows.first + query) + column;
    auto values = math::load<8>(at);
    const auto others = math::load<8>(held.row<BFloat16>(blockIdx.y * held_rows + query) + column);
    for (int i = 0; i < 8; ++i) values.at[i] += share * (others.at[i] - values.at[i]);
    math::store(at, values);
  }
}

/// Copies the slots' rows of a gradient to `held`, or adds them back. The grid is (rows, slots).
__global__ void hold_kernel(const __grid_constant__ Batch batch, bool is_by_key, Tensor gradient, Tensor held,
                            int held_rows, bool adds_back) {
  const Rows rows = is_by_key ? batch.slots[blockIdx.y].keys : batch.slots[blockIdx.y].queries;
  if (blockIdx.x >= rows.count) return;
  for (int column = threadIdx.x * 8; column < gradient.columns; column += kThreads * 8) {
    BFloat16* at = gradient.row<BFloat16>(rows.first + blockIdx.x) + column;
    BFloat16* kept = held.row<BFloat16>(blockIdx.y * held_rows + blockIdx.x) + column;
    auto values = math::load<8>(at);
    if (adds_back) {
      const auto earlier = math::load<8>(kept);
      for (int i = 0; i < 8; ++i) values.at[i] += earlier.at[i];
    }
    math::store(adds_back ? at : kept, values);
  }
}

class CudnnAttention final : public Attention {
 public:
  CudnnAttention(const AttentionShape& shape, const Tensor& workspace, cudaStream_t stream, bool is_hopper)
      : sizes_(shape),
        stream_(stream),
        most_short_keys_(static_cast<int>(std::min(shape.longest, sizes_.keys) / kLongestOverShort)),
        of_short_(make_builtin_attention(shape, workspace, stream, is_hopper, most_short_keys_)),
        spare_lse_(Tensor::dense(workspace.data, DType::float32, shape.rows, shape.spec.heads)),
        table_(after(workspace.as_bytes(), builtin_bytes(shape))),
        padded_lse_(after(table_, CudnnSizes::kTableBytes)),
        rest_(after(padded_lse_, sizes_.lse_bytes(Part::causal))),
        graphs_(sizes_, table_.row<SlotTable>(), padded_lse_.row<float>(), stream) {}

  void forward(const AttentionCall& given) override {
    AttentionCall call = given;
    if (!call.lse) call.lse = spare_lse_;
    of_short_->forward(call);
    for (const Batch& batch : batches(call, Part::causal)) {
      run(batch, call, nullptr);
      move_lse(batch, call, LseMove::from_padded);
    }
    const int held_rows = static_cast<int>(sizes_.queries(Part::unmasked));
    AttentionCall on_earlier = call;
    on_earlier.out = Tensor::dense(rest_.data, DType::bfloat16, sizes_.slots * held_rows, call.out.columns);
    for (const Batch& batch : batches(call, Part::unmasked)) {
      run(batch, on_earlier, nullptr, held_rows);
      merge_kernel<<<grid_of(batch, &Slot::queries), kThreads, 0, stream_>>>(batch, call.out, call.lse, on_earlier.out,
                                                                             padded_lse_.row<float>(), held_rows);
      move_lse(batch, call, LseMove::merge_padded);
    }
  }

  void backward(const AttentionCall& call, const AttentionGradients& gradients) override {
    of_short_->backward(call, gradients);
    for (const Part part : {Part::causal, Part::unmasked}) {
      for (const Batch& batch : batches(call, part)) {
        move_lse(batch, call, LseMove::to_padded);
        if (part == Part::unmasked) hold(batch, gradients, false);
        run(batch, call, &gradients);
        if (part == Part::unmasked) hold(batch, gradients, true);
      }
    }
  }

 private:
  static Tensor after(const Tensor& bytes, std::int64_t count) { return bytes.row_range(count, bytes.rows - count); }

  static dim3 grid_of(const Batch& batch, Rows Slot::*side) {
    int rows = 0;
    for (int slot = 0; slot < batch.count; ++slot) rows = std::max(rows, (batch.slots[slot].*side).count);
    return dim3(rows, batch.count);
  }

  [[nodiscard]] bool is_long(const Segment& segment) const { return segment.keys > most_short_keys_; }

  /// The problems that the builtin kernels leave, each of which fits a slot.
  [[nodiscard]] std::vector<Slot> problems(const AttentionCall& call, Part part) const {
    std::vector<Slot> whole;
    for (const Segment& segment : call.segments) {
      if (segment.queries == 0) continue;
      const Rows queries{segment.first_query, segment.queries};
      if (part == Part::unmasked && segment.prefix >= 0) {
        const Segment& prefix = call.segments[segment.prefix];
        if (is_long(segment) || is_long(prefix)) add_joined(whole, {queries, {prefix.first_key, prefix.keys}});
      }
      if (!is_long(segment)) continue;
      for (const Rows& run : queries.cut(sizes_.keys)) {
        const Rows earlier{segment.first_key, segment.keys - (queries.end() - run.first)};
        whole.push_back({run, part == Part::causal ? Rows{earlier.end(), run.count} : earlier});
      }
    }
    std::ranges::stable_sort(whole, {}, [](const Slot& slot) { return slot.queries.first; });
    std::vector<Slot> slots;
    for (const Slot& problem : whole) {
      for (const Rows& keys : problem.keys.cut(sizes_.keys)) {
        for (const Rows& queries : problem.queries.cut(sizes_.queries(part))) slots.push_back({queries, keys});
      }
    }
    return slots;
  }

  /// An example's completions are one problem on their prefix.
  static void add_joined(std::vector<Slot>& problems, const Slot& next) {
    const auto before = std::ranges::find_if(
        problems, [&](const Slot& slot) { return slot.keys == next.keys && slot.queries.end() == next.queries.first; });
    if (before == problems.end()) return problems.push_back(next);
    before->queries.count += next.queries.count;
  }

  /// Within a batch the rows ascend, as cuDNN's offsets must, and so no two slots write the same results.
  [[nodiscard]] std::vector<Batch> batches(const AttentionCall& call, Part part) const {
    std::vector<Batch> all;
    const auto fits = [&](const Batch& batch, const Slot& slot) {
      const Slot& last = batch.slots[batch.count - 1];
      return batch.count < sizes_.slots && last.keys.end() <= slot.keys.first &&
             last.queries.end() <= slot.queries.first;
    };
    for (const Slot& slot : problems(call, part)) {
      if (all.empty() || !fits(all.back(), slot)) all.push_back({part});
      all.back().slots[all.back().count++] = slot;
    }
    return all;
  }

  void run(const Batch& batch, const AttentionCall& call, const AttentionGradients* gradients, int held_rows = 0) {
    describe_kernel<<<1, sizes_.slots + 1, 0, stream_>>>(batch, table_.row<SlotTable>(), call, held_rows);
    check(cudaGetLastError(), "attention");
    graphs_.run(batch.part, call, gradients, after(rest_, batch.part == Part::causal ? 0 : sizes_.held_bytes()));
  }

  void move_lse(const Batch& batch, const AttentionCall& call, LseMove move) const {
    const dim3 grid(sizes_.queries(batch.part) / kThreads, sizes_.shape.spec.heads, batch.count);
    lse_kernel<<<grid, kThreads, 0, stream_>>>(batch, call.lse, padded_lse_.row<float>(), move);
    check(cudaGetLastError(), "attention");
  }

  /// cuDNN overwrites gradients, and only in place: with other strides they come out wrong.
  void hold(const Batch& batch, const AttentionGradients& gradients, bool adds_back) const {
    std::byte* next = rest_.data;
    for (const Tensor* gradient : {&gradients.d_q, &gradients.d_k, &gradients.d_v}) {
      const bool is_by_key = gradient != &gradients.d_q;
      const int rows = static_cast<int>(is_by_key ? sizes_.keys : sizes_.queries(Part::unmasked));
      const Tensor held = Tensor::dense(next, DType::bfloat16, sizes_.slots * rows, gradient->columns);
      hold_kernel<<<grid_of(batch, is_by_key ? &Slot::keys : &Slot::queries), kThreads, 0, stream_>>>(
          batch, is_by_key, *gradient, held, rows, adds_back);
      next += held.bytes();
    }
    check(cudaGetLastError(), "attention");
  }

  CudnnSizes sizes_;
  cudaStream_t stream_;
  int most_short_keys_;
  std::unique_ptr<Attention> of_short_;
  Tensor spare_lse_;                  // in place of the builtin's deltas, which a forward does not use
  Tensor table_, padded_lse_, rest_;  // the workspace's bytes from there on
  CudnnGraphs graphs_;
};

}  // namespace

std::unique_ptr<Attention> make_cudnn_attention(const AttentionShape& shape, const Tensor& workspace,
                                                cudaStream_t stream, bool is_hopper) {
  return std::make_unique<CudnnAttention>(shape, workspace, stream, is_hopper);
}

}  // namespace dpo::cuda
