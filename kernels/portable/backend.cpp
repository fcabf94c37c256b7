#include "kernels/backend.hpp"

#include <chrono>
#include <cstring>
#include <utility>

#include "kernels/deltanet_formulas.hpp"
#include "kernels/formulas.hpp"
#include "kernels/host_memory.hpp"
#include "kernels/portable/attention.hpp"
#include "kernels/portable/delta_rule.hpp"
#include "kernels/portable/fp8.hpp"
#include "kernels/portable/launcher.hpp"
#include "kernels/portable/matmul.hpp"
#include "kernels/portable/reductions.hpp"
#include "kernels/portable/sampling.hpp"

namespace dpo {
namespace portable {
namespace {

class PortableBackend final : public Formulas<Launcher> {
 public:
  using Formulas::Formulas;

  std::shared_ptr<std::byte> allocate(Memory /*memory*/, std::int64_t bytes) override { return map_host_memory(bytes); }
  void copy(const Tensor& to, const Tensor& from, Stream /*stream*/) override {
    if (from.bytes() > 0) std::memcpy(to.data, from.data, from.bytes());
  }
  void zero(const Tensor& tensor, Stream /*stream*/) override {
    if (tensor.elements() == 0) return;
    if (tensor.stride == tensor.columns) return void(std::memset(tensor.data, 0, tensor.bytes()));
    for (std::int64_t row = 0; row < tensor.rows; ++row) {
      std::memset(tensor.row_range(row, 1).data, 0, tensor.columns * size_of(tensor.type));
    }
  }
  Event make_event() override { return {}; }
  void record(Event /*event*/, Stream /*stream*/) override {}
  void wait(Stream /*stream*/, Event /*event*/) override {}
  bool has_happened(Event /*event*/) override { return true; }
  void synchronize(Event /*event*/) override {}
  void synchronize(Stream /*stream*/) override {}
  void adopt_thread() override {}
  void* native(Stream /*stream*/) override { return nullptr; }
  std::int64_t bytes_in_use() override { return 0; }
  void push_range(const char* name) override { Kokkos::Profiling::pushRegion(name); }
  void pop_range() override { Kokkos::Profiling::popRegion(); }
  void begin_delay(Delay delay) override {
    delay_ = delay;
    delay_start_ = Clock::now();
  }
  void end_delay() override {
    delays_[static_cast<int>(delay_)] += std::chrono::duration<double>(Clock::now() - delay_start_).count();
  }
  Delays take_delays() override { return std::exchange(delays_, {}); }

  void matmul(const Matmul& product) override {
    if (!product.left.scales) return portable::matmul(product, launcher().threads);
    std::vector<float> left, right;
    matmul({product.out, from_fp8(product.left, left), from_fp8(product.right, right), product.scale, product.addend,
            product.bias});
  }
  void grouped_matmul(const GroupedMatmul& product) override { portable::grouped_matmul(product, launcher().threads); }
  void to_fp8(const Operand& out, const Operand& input, const Fp8Tail& tail) override {
    portable::to_fp8(launcher(), out, input, tail);
  }
  std::unique_ptr<Attention> make_attention(const AttentionShape& shape, const Tensor& workspace) override {
    return portable::make_attention(shape, workspace);
  }
  std::unique_ptr<DeltaNet> make_deltanet(const DeltaNetShape& shape, const Tensor& workspace) override {
    return std::make_unique<DeltaNetFormulas<Launcher>>(launcher(), shape, workspace, portable::make_delta_rule(shape));
  }
  void normalize(const Norm& norm, const Tensor& out) override {
    portable::normalize(launcher(), norm, out);
    if (norm.rounded.scales) to_fp8(norm.rounded, plain(out), {});
  }
  void normalize_backward(const Norm& norm, const Tensor& d_out, const Tensor& addend, const Tensor& d_input,
                          const Tensor& d_weight) override {
    if (d_weight) portable::add_column_sums(launcher(), d_weight, d_out, norm);
    portable::normalize_backward(launcher(), norm, d_out, addend, d_input);
  }
  void add_column_sums(const Tensor& sums, const Tensor& input) override {
    portable::add_column_sums(launcher(), sums, input, {});
  }
  void sum_squares(double* total, const Tensor& values) override { *total = portable::sum_squares(launcher(), values); }
  void score_tokens(const Tensor& scores, const Tensor& logits, float softcap, const Tensor& targets,
                    const Tensor& d_logits, const LogitSlice& slice) override {
    portable::score_tokens(launcher(), scores, logits, softcap, targets, d_logits, slice);
  }
  void choose_tokens(const TokenChoice& choice) override { portable::choose_tokens(launcher(), choice); }

 private:
  using Clock = std::chrono::steady_clock;
  Delays delays_{};
  Delay delay_{};
  Clock::time_point delay_start_;
};

}  // namespace
}  // namespace portable

std::unique_ptr<Backend> make_portable_backend(int threads, [[maybe_unused]] int gpu_index) {
  // Kokkos can start only once in a process.
#if KOKKOS_VERSION >= 30700
  static const Kokkos::ScopeGuard kokkos(
      Kokkos::InitializationSettings().set_num_threads(threads).set_device_id(gpu_index).set_disable_warnings(true));
#else
  static const Kokkos::ScopeGuard kokkos;
#endif
  portable::use_one_blas_thread();
  return std::make_unique<portable::PortableBackend>(portable::Launcher{threads});
}

}  // namespace dpo
