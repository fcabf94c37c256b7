#include "kernels/cuda/attention/cudnn_graphs.hpp"

#include <cudnn_frontend.h>

#include <array>
#include <map>
#include <tuple>

#include "kernels/handle.hpp"

namespace dpo::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Attributes = fe::graph::Tensor_attributes;
using Node = std::shared_ptr<Attributes>;

enum Id : std::int64_t { kQ = 1, kK, kV, kOut, kDQ, kDK, kDV, kDOut, kLse, kQueryLengths, kKeyLengths };
constexpr std::int64_t kOffsets = 100;  // plus a tensor's id, the id of its offsets

/// Of q, k, v and out. A gradient whose stride differs from its tensor's comes out silently wrong.
using Strides = std::array<std::int64_t, 4>;

void check(fe::error_t status) {
  if (status.is_bad()) throw std::runtime_error("cuDNN: " + status.get_message() + ". Set attention: builtin");
}

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(std::string("cuDNN: ") + cudnnGetErrorString(status));
}

class GraphBuilder {
 public:
  GraphBuilder(const CudnnSizes& sizes, Part part, const Strides& strides)
      : sizes_(sizes), spec_(sizes.shape.spec), part_(part), strides_(strides) {
    graph_->set_sm_version(sizes.shape.capability)
        .set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  std::unique_ptr<Graph> describe(bool is_backward) {
    if (is_backward) {
      auto settings = masked<fe::graph::SDPA_backward_attributes>().set_deterministic_algorithm(sizes_.is_reproducible);
      Attributes lse;
      const auto results = graph_->sdpa_backward(input(kQ), input(kK), input(kV), input(kOut), input(kDOut),
                                                 graph_->tensor(padded_lse(lse)), settings);
      for (const Id id : {kDQ, kDK, kDV}) ragged(*results[id - kDQ], id).set_output(true);
    } else {
      auto settings = masked<fe::graph::SDPA_attributes>().set_generate_stats(true);
      const auto results = graph_->sdpa(input(kQ), input(kK), input(kV), settings);
      ragged(*results[0], kOut).set_output(true);
      padded_lse(*results[1]).set_output(true);
    }
    return std::move(graph_);
  }

 private:
  template <typename Settings>
  Settings masked() {
    Settings settings;
    settings.set_attn_scale(spec_.scale)
        .set_padding_mask(true)
        .set_seq_len_q(by_slot(kQueryLengths, sizes_.slots, fe::DataType_t::INT32))
        .set_seq_len_kv(by_slot(kKeyLengths, sizes_.slots, fe::DataType_t::INT32));
    if (part_ == Part::causal) {
      settings.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
    }
    return settings;
  }

  Node by_slot(std::int64_t id, std::int64_t count, fe::DataType_t type) {
    return graph_->tensor(
        Attributes().set_uid(id).set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
  }

  Attributes& ragged(Attributes& tensor, Id id) {
    const std::int64_t kind = id >= kDQ ? id - kDQ + kQ : id;
    const bool is_by_key = kind == kK || kind == kV;
    const std::int64_t rows = is_by_key ? sizes_.keys : sizes_.queries(part_), stride = strides_[kind - kQ];
    const std::int64_t size = kind == kQ || kind == kK ? spec_.key_size : spec_.value_size;
    return tensor.set_uid(id)
        .set_dim({sizes_.slots, is_by_key ? spec_.kv_heads : spec_.heads, rows, size})
        .set_stride({rows * stride, size, stride, 1})
        .set_ragged_offset(by_slot(kOffsets + id, sizes_.slots + 1, fe::DataType_t::INT64));
  }

  Attributes& padded_lse(Attributes& tensor) const {
    const std::int64_t rows = sizes_.queries(part_);
    return tensor.set_uid(kLse)
        .set_data_type(fe::DataType_t::FLOAT)
        .set_dim({sizes_.slots, spec_.heads, rows, 1})
        .set_stride({spec_.heads * rows, rows, 1, 1});
  }

  Node input(Id id) {
    Attributes tensor;
    return graph_->tensor(ragged(tensor, id));
  }

  CudnnSizes sizes_;
  AttentionSpec spec_;
  Part part_;
  Strides strides_;
  std::unique_ptr<Graph> graph_ = std::make_unique<Graph>();
};

/// cuDNN wants every field. Support depends on the capability and the shared memory; the rest are an A100's.
std::string card_of(int capability) {
  const int shared_kib = capability == 80 || capability == 87 ? 163 : capability >= 90 && capability < 120 ? 227 : 99;
  return R"({"deviceVer":)" + std::to_string(capability * 10) + R"(,"maxSharedMemoryPerBlockOptin":)" +
         std::to_string(shared_kib << 10) + R"(,"deviceName":"","multiProcessorCount":108,"memoryBusWidth":5120,
      "smCountOrigin":0,"warpSize":32,"maxSharedMemoryPerBlock":49152,"oversizedSharedMemoryPerBlock":0,
      "reservedSharedMemoryPerBlock":1024,"maxRegistersPerSM":65536,"maxCtasPerSM":32,"maxThreadsPerBlock":1024,
      "maxThreadsPerSM":2048,"regsPerBlock":65536,"totalGlobalMem":42949672960,"smClockRateKHz":1410000,
      "l2CacheSize":41943040,"maxBlockSize":[1024,1024,64],"memClockRateKHz":1593000,
      "maxGridSize":[2147483647,65535,65535],"supportCoopLaunch":1,"pciDeviceId":0,"isTccDriver":0,"cudaDeviceId":0,
      "driverVer":13000})";
}

fe::error_t check_support(const CudnnSizes& sizes, Part part, bool is_backward, const std::string& card) {
  // As in a model, where one product gives q, k and v.
  const AttentionSpec& spec = sizes.shape.spec;
  const std::int64_t stride = spec.heads * spec.key_size + spec.kv_heads * (spec.key_size + spec.value_size);
  const auto graph =
      GraphBuilder(sizes, part, {stride, stride, stride, spec.heads * spec.value_size}).describe(is_backward);
  const auto properties = std::make_shared<fe::DeviceProperties>();
  check(properties->deserialize({card.begin(), card.end()}));
  graph->set_device_properties(properties);
  fe::error_t status = graph->validate();
  if (status.is_good()) status = graph->build_operation_graph();
  if (status.is_good()) status = graph->create_execution_plans({fe::HeurMode_t::A});
  return status.is_good() ? graph->deselect_workspace_greater_than(sizes.engine_bytes(part)).check_support() : status;
}

}  // namespace

std::string cudnn_refusal(const AttentionShape& shape, const std::string& card) {
  if (const std::size_t version = cudnnGetVersion(); version < DPO_HPC_OLDEST_CUDNN) {
    const auto name = [](std::size_t of) { return std::to_string(of / 10000) + "." + std::to_string(of / 100 % 100); };
    return "version " + name(version) + " was loaded, and the oldest that works is " + name(DPO_HPC_OLDEST_CUDNN);
  }
  if (int driver = 0; card.empty() && (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)) {
    return expected_cudnn_refusal(shape);
  }
  for (const bool is_backward : {true, false}) {
    if (is_backward && !shape.has_backward) continue;
    for (const Part part : {Part::causal, Part::unmasked}) {
      fe::error_t status =
          check_support(CudnnSizes(shape), part, is_backward, card.empty() ? card_of(shape.capability) : card);
      if (status.is_good()) continue;
      // The list of engines that follows such a message is of no use to a user.
      const std::string message = status.get_message();
      return "its support check says: " + message.substr(0, std::min(message.find('\n'), message.find(" for _")));
    }
  }
  return {};
}

struct CudnnGraphs::State {
  CudnnSizes sizes;
  SlotTable* table;
  float* lse;
  Handle<cudnnHandle_t, cudnnDestroy> handle;
  std::map<std::tuple<Part, bool, Strides>, std::unique_ptr<Graph>> graphs;
};

CudnnGraphs::CudnnGraphs(const CudnnSizes& sizes, SlotTable* table, float* lse, cudaStream_t stream)
    : state_(new State{sizes, table, lse}) {
  check(cudnnCreate(state_->handle.out()));
  check(cudnnSetStream(state_->handle.get(), stream));
}

CudnnGraphs::~CudnnGraphs() = default;

void CudnnGraphs::run(Part part, const AttentionCall& call, const AttentionGradients* gradients,
                      const Tensor& workspace) {
  const Strides strides = {call.q.stride, call.k.stride, call.v.stride, call.out.stride};
  std::unique_ptr<Graph>& graph = state_->graphs[{part, gradients != nullptr, strides}];
  if (!graph) {
    graph = GraphBuilder(state_->sizes, part, strides).describe(gradients != nullptr);
    graph->deselect_workspace_greater_than(state_->sizes.engine_bytes(part));
    check(graph->build(state_->handle.get(), {fe::HeurMode_t::A}));
  }
  if (graph->get_workspace_size() > workspace.bytes()) {
    throw std::runtime_error("cuDNN wants " + std::to_string(graph->get_workspace_size() >> 20) +
                             " MiB of workspace, and " + std::to_string(workspace.bytes() >> 20) +
                             " were planned. Set attention: builtin");
  }

  SlotTable* table = state_->table;
  std::unordered_map<std::int64_t, void*> pointers = {
      {kLse, state_->lse}, {kQueryLengths, table->queries}, {kKeyLengths, table->keys}};
  const auto bind = [&](std::int64_t id, const std::array<Tensor, 4>& tensors) {
    std::int64_t* const offsets[] = {table->q, table->k, table->v, table->out};
    for (std::int64_t kind = 0; kind < 4; ++kind) {
      if (tensors[kind].stride != strides[kind]) throw std::logic_error("a gradient of attention has its own stride");
      pointers[id + kind] = tensors[kind].data;
      pointers[kOffsets + id + kind] = offsets[kind];
    }
  };
  bind(kQ, {call.q, call.k, call.v, call.out});
  if (gradients != nullptr) bind(kDQ, {gradients->d_q, gradients->d_k, gradients->d_v, gradients->d_out});
  check(graph->execute(state_->handle.get(), pointers, workspace.data));
}

}  // namespace dpo::cuda
