// Attention for sampling, where a segment has one query and the time goes into reading keys and values.
//
// A block's 16 rows are a bundle: the heads that share a key head, of a few samples that share a prefix. It streams
// each sample's own keys, which the other samples' rows ignore, and then the prefix's, once for all. A bundle with much
// of the work is cut by its keys into parts, whose results a second kernel merges in a fixed order.

#include <algorithm>
#include <vector>

#include "kernels/cuda/attention/passes.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace dpo::cuda {
namespace {

/// Rows of k and v.
struct KeyRun {
  int first = 0, end = 0;

  DPO_HOST_DEVICE int steps(int step) const { return (end - first + step - 1) / step; }
};

/// Its runs are each sample's own keys, and then the prefix's.
struct Bundle {
  DPO_HOST_DEVICE KeyRun own(int sample) const {
    const Segment& segment = segments[first + sample];
    const int end = segment.first_key + segment.keys;
    return {end - min(segment.keys, window), end};
  }
  DPO_HOST_DEVICE KeyRun of_prefix(int sample) const {
    const Segment& segment = segments[first + sample];
    if (segment.prefix < 0) return {};
    const Segment& prefix = segments[segment.prefix];
    const int end = prefix.first_key + prefix.keys;
    return {end - min(prefix.keys, max(0, window - segment.keys)), end};
  }
  DPO_HOST_DEVICE KeyRun run(int index) const {
    if (index < samples) return own(index);
    KeyRun seen = of_prefix(0);
    for (int sample = 1; sample < samples; ++sample) seen.first = min(seen.first, of_prefix(sample).first);
    return seen;
  }
  DPO_HOST_DEVICE int steps(int step) const {
    int count = 0;
    for (int index = 0; index <= samples; ++index) count += run(index).steps(step);
    return count;
  }

  const Segment* segments;
  int first, samples, window;
};

/// One part of a bundle's steps.
struct Part {
  static constexpr int kMost = 128, kFewestKeys = 128;

  std::uint32_t first_segment : 27, samples : 5;
  std::uint32_t index : 8, count : 8;
  std::uint32_t first_slot : 16;  ///< of the bundle's partial results
};

/// They travel as a kernel's parameter, of which there is 4 KiB. That spares a kernel or a copy to list them.
struct Parts {
  static constexpr int kMost = 400;
  Part at[kMost];
};

/// The heads of a key head that one block takes, and the blocks that a part needs for all heads.
DPO_HOST_DEVICE int heads_in_block(const Problem& p) { return min(p.group, kDecodeRows); }
DPO_HOST_DEVICE int blocks_of_part(const Problem& p) { return (p.group + kDecodeRows - 1) / kDecodeRows * p.kv_heads; }

/// A block's rows. The grid is (blocks of a part, parts).
struct BundleRows {
  __device__ BundleRows(const Problem& problem, const Parts& parts)
      : p(problem),
        part(parts.at[blockIdx.y]),
        bundle{p.segments, static_cast<int>(part.first_segment), static_cast<int>(part.samples), p.window} {}

  __device__ int kv_head() const { return blockIdx.x % p.kv_heads; }
  /// Rows that do not exist repeat the last sample, or the last head.
  __device__ int sample(int row) const { return min(row / heads_in_block(p), bundle.samples - 1); }
  __device__ Place place(int row) const {
    const int head = blockIdx.x / p.kv_heads * kDecodeRows + row % heads_in_block(p);
    return {p.segments[bundle.first + sample(row)].first_query, kv_head() * p.group + min(head, p.group - 1),
            head < p.group && row < bundle.samples * heads_in_block(p)};
  }
  /// A row's partial result: pairs of sums, and then its largest logit and its weights' total.
  __device__ float2* partial(float* partials, int index, int row) const {
    const int slot = (part.first_slot + index) * gridDim.x + blockIdx.x;
    return reinterpret_cast<float2*>(partials) + (slot * kDecodeRows + row) * (p.v.size / 2 + 1);
  }

  const Problem& p;
  Part part;
  Bundle bundle;
};

/// The step that a block has reached.
template <typename T>
struct KeyCursor {
  __device__ __forceinline__ explicit KeyCursor(const BundleRows& given) : rows(given), keys(rows.bundle.run(0)) {
    const int steps = rows.bundle.steps(T::kStep), index = rows.part.index, count = rows.part.count;
    int skipped = steps * index / count;
    left = steps * (index + 1) / count - skipped;
    for (; skipped >= keys.steps(T::kStep); keys = rows.bundle.run(++run)) skipped -= keys.steps(T::kStep);
    keys.first += skipped * T::kStep;
  }

  __device__ bool is_done() const { return left == 0; }
  __device__ __forceinline__ void advance() {
    keys.first += T::kStep;
    if (--left > 0 && keys.first >= keys.end) keys = rows.bundle.run(++run);
  }
  __device__ __forceinline__ void fetch(Stage<T>& stage) const {
    const int head = rows.kv_head();
    stage.fetch(rows.p.k, rows.p.v, [&](int row) {
      return Place{keys.first + row, head, keys.first + row < keys.end};
    });
  }

  const BundleRows& rows;
  KeyRun keys;  ///< what is left of the run
  int run = 0, left;
};

__device__ __forceinline__ void store_lse(const Problem& p, const Place& place, float top, float total) {
  if (p.lse) p.lse.row<float>(place.row)[place.head] = (top + __log2f(total)) * (1 / kLog2E);
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocks)
    decode_kernel(const __grid_constant__ Problem p, const __grid_constant__ Parts parts, float* partials) {
  auto& shared = Shared<T, 1>::get();
  const BundleRows rows(p, parts);
  const auto place_of = [&](int row) { return rows.place(T::row(row)); };
  const auto query_runs = load_runs<T>(p.q, place_of);
  const KeyCursor<T> start(rows);
  shared.start_first(start);
  const auto queries = regrouped(query_runs);
  const int samples[] = {rows.sample(T::row(0)), rows.sample(T::row(1))};
  const int prefix_firsts[] = {rows.bundle.of_prefix(samples[0]).first, rows.bundle.of_prefix(samples[1]).first};
  RunningSoftmax<T> softmax(rows.part.index == 0 ? p.sinks : nullptr, place_of);
  Sums<T, T::kSlice> out;

  shared.stream(start, [&](const Stage<T>& stage, const KeyCursor<T>& step) {
    Sums<T, T::kStep> scores[1];
    add_scores(scores[0], queries, {stage.scored, 0});
    shared.add_slices(scores);
    if (p.softcap > 0) scores[0].each([&](float& score, int, int) { score = fast_tanh(score * p.scale_in_cap); });
    const KeyRun keys = step.keys;
    const bool is_prefix = step.run == rows.bundle.samples;
    scores[0].each([&](float& score, int row, int column) {
      const int first_seen = is_prefix ? prefix_firsts[row] - keys.first : step.run == samples[row] ? 0 : T::kStep;
      if (column < first_seen || column >= keys.end - keys.first) score = -INFINITY;
    });
    softmax.weigh(scores[0], logit_factor(p), out);
    add_weighted(out, rounded(scores[0]), {stage.weighed, 0});
  });

  const float totals[] = {across_quad(softmax.totals[0]), across_quad(softmax.totals[1])};
  if (rows.part.count == 1) {
#pragma unroll
    for (int row = 0; row < T::kLaneRows; ++row) {
      if (T::leads() && place_of(row).exists) store_lse(p, place_of(row), softmax.tops[row], totals[row]);
    }
    out.each([&](float& sum, int row, int) { sum = __fdividef(sum, totals[row]); });
    return store_rows(p.out, place_of, out);
  }
#pragma unroll
  for (int row = 0; row < T::kLaneRows; ++row) {
    if (!place_of(row).exists) continue;
    float2* to = rows.partial(partials, rows.part.index, T::row(row));
    if (T::leads()) to[p.v.size / 2] = {softmax.tops[row], totals[row]};
    to += T::first_run() * 4 + lane() % 4;
#pragma unroll
    for (int run = 0; run < T::kSlice / 8; ++run) {
      if (T::first_run() + run < p.v.runs) to[run * 4] = {out.at[row][run][0], out.at[row][run][1]};
    }
  }
}

/// `firsts` has each cut bundle's first part. A block has row blockIdx.z, and a thread two of its values.
__global__ void merge_kernel(const __grid_constant__ Problem p, const __grid_constant__ Parts firsts, float* partials) {
  const BundleRows rows(p, firsts);
  const Place place = rows.place(blockIdx.z);
  if (!place.exists) return;
  float top = -INFINITY, total = 0;
  float2 sums = {};
#pragma unroll 8
  for (int index = 0; index < rows.part.count; ++index) {
    const float2* partial = rows.partial(partials, index, blockIdx.z);
    const float2 theirs = partial[threadIdx.x], softmax = partial[p.v.size / 2];
    const float higher = fmaxf(top, softmax.x), kept = fast_exp2(top - higher), added = fast_exp2(softmax.x - higher);
    sums = {sums.x * kept + theirs.x * added, sums.y * kept + theirs.y * added};
    total = total * kept + softmax.y * added;
    top = higher;
  }
  reinterpret_cast<Pair*>(place.in(p.out, 0))[threadIdx.x] = pair_of(sums.x / total, sums.y / total);
  if (threadIdx.x == 0) store_lse(p, place, top, total);
}

/// No part has more than a share of the work that would fill `blocks`. The longest come first, since blocks start in
/// order.
std::vector<Part> list_parts(const Problem& p, std::span<const Segment> segments, int step, int blocks) {
  std::vector<std::pair<int, Bundle>> bundles;  // with their steps
  std::int64_t all_steps = 0;
  for (int index = 0; index < std::ssize(segments); ++index) {
    if (segments[index].queries != 1) continue;
    Bundle bundle{segments.data(), index, 1, p.window};
    const auto joins = [&](const Segment& next) {
      return next.queries == 1 && next.prefix >= 0 && next.prefix == segments[index].prefix;
    };
    for (; bundle.samples < kDecodeRows / heads_in_block(p) && index + 1 < std::ssize(segments); ++index) {
      if (!joins(segments[index + 1])) break;
      ++bundle.samples;
    }
    all_steps += bundles.emplace_back(bundle.steps(step), bundle).first;
  }
  const auto longest =
      std::max<std::int64_t>(Part::kFewestKeys / step, ceil_div(all_steps * blocks_of_part(p), blocks));
  const auto parts_of = [&](int steps) { return std::min<unsigned>(ceil_div(steps, longest), Part::kMost); };
  std::ranges::stable_sort(bundles, std::greater{},
                           [&](const auto& sized) { return sized.first / parts_of(sized.first); });

  std::vector<Part> parts;
  unsigned slots = 0;
  for (const auto& [steps, bundle] : bundles) {
    const unsigned count = parts_of(steps), first = bundle.first, samples = bundle.samples;
    for (unsigned index = 0; index < count; ++index) parts.push_back({first, samples, index, count, slots});
    if (count > 1) slots += count;
  }
  return parts;
}

/// Calls launch(some, how many) until all have had their turn.
template <typename Launch>
void in_launches(const std::vector<Part>& parts, const Launch& launch) {
  const std::int64_t launches = ceil_div(std::ssize(parts), Parts::kMost);
  for (std::int64_t index = 0; index < launches; ++index) {
    Parts some{};
    const auto end = std::copy(parts.begin() + std::ssize(parts) * index / launches,
                               parts.begin() + std::ssize(parts) * (index + 1) / launches, some.at);
    launch(some, static_cast<unsigned>(end - some.at));
    check(cudaGetLastError(), "decoding attention");
  }
}

template <typename T>
void decode_in(const Passes& passes, float* partials, int blocks) {
  constexpr int kBytes = sizeof(Shared<T, 1>);
  static_assert(kBytes <= 99 << 10 && T::kRows == kDecodeRows && sizeof(Problem) + sizeof(Parts) + 8 <= 4096);
  const Problem& p = passes.problem;
  std::vector<Part> parts = list_parts(p, passes.segments, T::kStep, blocks);
  check(cudaFuncSetAttribute(decode_kernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes), "attention");
  in_launches(parts, [&](const Parts& some, unsigned count) {
    decode_kernel<T><<<dim3(blocks_of_part(p), count), T::kThreads, kBytes, passes.stream>>>(p, some, partials);
  });
  std::erase_if(parts, [](const Part& part) { return part.count == 1 || part.index > 0; });
  in_launches(parts, [&](const Parts& some, unsigned count) {
    merge_kernel<<<dim3(blocks_of_part(p), count, kDecodeRows), p.v.size / 2, 0, passes.stream>>>(p, some, partials);
  });
}

}  // namespace

void Passes::decode(float* partials) const {
  with_tiling<Tiling<64, 2, 1, 16, 64, 64, 4>, Tiling<128, 2, 1, 16, 32, 32, 4>, Tiling<256, 4, 1, 16, 16, 16, 3>,
              Tiling<512, 4, 1, 16, 16, 16, 2>>([&]<typename T>(T) { decode_in<T>(*this, partials, kDecodeBlocks); });
}

}  // namespace dpo::cuda
