#include <nvtx3/nvToolsExt.h>

#include <deque>

#include "kernels/backend.hpp"
#include "kernels/cuda/attention/attention.hpp"
#include "kernels/cuda/delay_clock.hpp"
#include "kernels/cuda/deltanet/delta_rule.hpp"
#include "kernels/cuda/fp8.hpp"
#include "kernels/cuda/glu_matmul.hpp"
#include "kernels/cuda/grouped/matmul.hpp"
#include "kernels/cuda/matmul.hpp"
#include "kernels/cuda/reductions.hpp"
#include "kernels/cuda/sampling.hpp"
#include "kernels/cuda/thin_products.hpp"
#include "kernels/deltanet_formulas.hpp"
#include "kernels/formulas.hpp"
#include "kernels/handle.hpp"
#include "kernels/host_memory.hpp"
#include DPO_HPC_LAUNCHER

namespace dpo {
namespace cuda {
namespace {

constexpr std::int64_t kWorkspaceBytes = std::int64_t{32} << 20;  // what cuBLASLt asks for on Hopper

/// Comes before the back end's other bases and members, which need the GPU chosen and the streams made.
struct Streams {
  explicit Streams(int gpu_index) : gpu(gpu_index) {
    check(cudaSetDevice(gpu), "choosing the GPU");
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu), "counting multiprocessors");
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "asking for stream priorities");
    for (int index = 0; index < kStreams; ++index) {
      // Collectives go first: other ranks wait for them.
      const int priority = index == static_cast<int>(Stream::compute) ? lowest : highest;
      check(cudaStreamCreateWithPriority(owned[index].out(), cudaStreamNonBlocking, priority), "making a stream");
      streams[index] = owned[index].get();
    }
  }

  int gpu, multiprocessors = 0;
  Handle<cudaStream_t, cudaStreamDestroy> owned[kStreams];
  std::array<cudaStream_t, kStreams> streams{};
};

__global__ void do_nothing() {}

/// A build for an older card keeps to that card's instructions, wherever it runs.
bool runs_hopper_code() {
  cudaFuncAttributes built{};
  check(cudaFuncGetAttributes(&built, do_nothing), "loading a kernel");
  return built.ptxVersion == 90 && built.binaryVersion == 90;
}

class CudaBackend final : private Streams, public Formulas<Launcher> {
 public:
  CudaBackend(int gpu_index, Twin twin)
      : Streams(gpu_index),
        Formulas(Launcher(streams)),
        is_hopper_(twin == Twin::fastest && runs_hopper_code()),
        workspace_(allocate(Memory::device, kWorkspaceBytes)),
        reductions_{of(Stream::compute), Tensor::dense(workspace_.get(), DType::uint8, kWorkspaceBytes)},
        matmuls_(of(Stream::compute), reductions_.partials),
        grouped_{of(Stream::compute), multiprocessors, is_hopper_} {}

  std::shared_ptr<std::byte> allocate(Memory memory, std::int64_t bytes) override {
    if (memory == Memory::host) return map_host_memory(bytes, nearest_node());
    const std::string what = "getting " + std::to_string(bytes >> 20) + " MiB of ";
    if (memory == Memory::pinned) {
      const auto mapping = map_host_memory(bytes, nearest_node());
      check(cudaHostRegister(mapping.get(), bytes, cudaHostRegisterDefault), (what + "pinned memory").c_str());
      return {mapping.get(), [mapping](std::byte* block) { cudaHostUnregister(block); }};
    }
    void* block = nullptr;
    check(cudaMalloc(&block, bytes), (what + "GPU memory (if others use the card, set gpu_memory_gib)").c_str());
    std::shared_ptr<std::byte> owner(static_cast<std::byte*>(block), cudaFree);
    zero(Tensor::dense(block, DType::uint8, bytes), Stream::compute);
    synchronize(Stream::compute);
    return owner;
  }
  void copy(const Tensor& to, const Tensor& from, Stream stream) override {
    if (from.bytes() > 0)
      check(cudaMemcpyAsync(to.data, from.data, from.bytes(), cudaMemcpyDefault, of(stream)), "copy");
  }
  void zero(const Tensor& tensor, Stream stream) override {
    if (tensor.elements() == 0) return;
    const std::int64_t size = size_of(tensor.type);
    check(tensor.stride == tensor.columns
              ? cudaMemsetAsync(tensor.data, 0, tensor.bytes(), of(stream))
              : cudaMemset2DAsync(tensor.data, tensor.stride * size, 0, tensor.columns * size, tensor.rows, of(stream)),
          "zero");
  }

  Event make_event() override {
    check(cudaEventCreateWithFlags(events_.emplace_back().out(), cudaEventDisableTiming | cudaEventBlockingSync),
          "making an event");
    return {static_cast<int>(events_.size()) - 1};
  }
  void record(Event event, Stream stream) override { check(cudaEventRecord(of(event), of(stream)), "record"); }
  void wait(Stream stream, Event event) override { check(cudaStreamWaitEvent(of(stream), of(event)), "wait"); }
  bool has_happened(Event event) override { return cudaEventQuery(of(event)) == cudaSuccess; }
  void synchronize(Event event) override { check(cudaEventSynchronize(of(event)), "earlier work on the GPU"); }
  void synchronize(Stream stream) override { check(cudaStreamSynchronize(of(stream)), "earlier work on the GPU"); }
  void adopt_thread() override { check(cudaSetDevice(gpu), "choosing the GPU"); }
  void* native(Stream stream) override { return of(stream); }
  std::int64_t bytes_in_use() override {
    std::size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for free memory");
    return static_cast<std::int64_t>(total - free);
  }
  void push_range(const char* name) override { nvtxRangePushA(name); }
  void pop_range() override { nvtxRangePop(); }
  void begin_delay(Delay delay) override { delay_clock_.begin(delay); }
  void end_delay() override { delay_clock_.end(); }
  Delays take_delays() override { return delay_clock_.take(); }

  void matmul(const Matmul& product) override { matmuls_.matmul(product); }
  void grouped_matmul(const GroupedMatmul& product) override {
    product.left.tensor.type == DType::float32 ? Formulas::grouped_matmul(product) : grouped_.multiply(product);
  }
  void matmul_glu(const Matmul& product, const Glu& gated, const Tensor& out, bool keeps) override {
    if (!is_hopper_ || !glu_matmuls_.takes(product)) return Formulas::matmul_glu(product, gated, out, keeps);
    glu_matmuls_.forward(product, gated, out, keeps);
  }
  void matmul_glu_backward(const Matmul& product, const Glu& gated) override {
    if (!is_hopper_ || !glu_matmuls_.takes(product)) return Formulas::matmul_glu_backward(product, gated);
    glu_matmuls_.backward(product, gated);
  }
  void thin_products(const ThinProducts& products) override {
    if (!is_thin(products.wide, products.rank())) return Formulas::thin_products(products);
    cuda::thin_products(products, reductions_.partials, of(Stream::compute));
  }
  void add_dropped_product(const Tensor& out, const Tensor& left, const Tensor& right,
                           const LoraDropout& dropout) override {
    if (!is_thin(out, left.columns)) return Formulas::add_dropped_product(out, left, right, dropout);
    cuda::add_dropped_product(out, left, right, dropout.mask, of(Stream::compute));
  }
  void to_fp8(const Operand& out, const Operand& input, const Fp8Tail& tail) override {
    cuda::to_fp8(out, input, tail, of(Stream::compute));
  }
  std::unique_ptr<Attention> make_attention(const AttentionShape& shape, const Tensor& workspace) override {
    return cuda::make_attention(shape, workspace, of(Stream::compute), is_hopper_);
  }
  std::unique_ptr<DeltaNet> make_deltanet(const DeltaNetShape& shape, const Tensor& workspace) override {
    return std::make_unique<DeltaNetFormulas<Launcher>>(launcher(), shape, workspace,
                                                        cuda::make_delta_rule(shape, of(Stream::compute)));
  }
  void normalize(const Norm& norm, const Tensor& out) override { reductions_.normalize(norm, out); }
  void normalize_backward(const Norm& norm, const Tensor& d_out, const Tensor& addend, const Tensor& d_input,
                          const Tensor& d_weight) override {
    reductions_.normalize_backward(norm, d_out, addend, d_input, d_weight);
  }
  void add_column_sums(const Tensor& sums, const Tensor& input) override { reductions_.add_column_sums(sums, input); }
  void sum_squares(double* total, const Tensor& values) override { reductions_.sum_squares(total, values); }
  void score_tokens(const Tensor& scores, const Tensor& logits, float softcap, const Tensor& targets,
                    const Tensor& d_logits, const LogitSlice& slice) override {
    reductions_.score_tokens(scores, logits, softcap, targets, d_logits, slice);
  }
  void choose_tokens(const TokenChoice& choice) override { cuda::choose_tokens(choice, of(Stream::compute)); }

 private:
  [[nodiscard]] int nearest_node() const {
    int node = -1;
    check(cudaDeviceGetAttribute(&node, cudaDevAttrHostNumaId, gpu), "asking for the GPU's NUMA node");
    return node;
  }
  [[nodiscard]] cudaStream_t of(Stream stream) const { return streams[static_cast<int>(stream)]; }
  [[nodiscard]] cudaEvent_t of(Event event) const { return events_[event.index].get(); }

  bool is_hopper_;
  std::shared_ptr<std::byte> workspace_;
  Reductions reductions_;
  Matmuls matmuls_;
  GroupedMatmuls grouped_;
  GluMatmuls glu_matmuls_{of(Stream::compute), multiprocessors};
  DelayClock delay_clock_{of(Stream::compute)};
  std::deque<Handle<cudaEvent_t, cudaEventDestroy>> events_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(int gpu_index, Twin twin) {
  return std::make_unique<cuda::CudaBackend>(gpu_index, twin);
}

}  // namespace dpo
