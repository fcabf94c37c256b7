dpo_room(dpo_kernels . PRIVATE OpenMP::OpenMP_CXX PkgConfig::Numa)

dpo_room(dpo_portable portable PUBLIC dpo_kernels PRIVATE Kokkos::kokkos PkgConfig::OpenBLAS OpenMP::OpenMP_CXX)
# No contraction: quantized values must have the same bits on every machine.
target_compile_options(dpo_portable PRIVATE -O3 -fno-math-errno -fno-trapping-math -ffp-contract=off)

if(DPO_HPC_HAS_CUDA)
  add_library(dpo_cuda STATIC cuda/backend.cu cuda/reductions.cu cuda/sampling.cu cuda/fp8.cu cuda/gpus.cpp cuda/matmul.cpp
    cuda/thin_products.cu cuda/grouped/matmul.cu $<TARGET_OBJECTS:dpo_hopper>)
  # Hopper's own instructions exist for the target sm_90a alone, so they are built for it whatever the rest is built for.
  add_library(dpo_hopper OBJECT cuda/attention/hopper.cu cuda/grouped/hopper.cu cuda/glu_matmul.cu)
  set_target_properties(dpo_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(dpo_hopper PRIVATE --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a)
  target_link_libraries(dpo_hopper PRIVATE dpo_common)
  file(GLOB attention CONFIGURE_DEPENDS cuda/attention/*.cu cuda/attention/*.cpp)
  list(FILTER attention EXCLUDE REGEX "/hopper.cu$")
  target_sources(dpo_cuda PRIVATE ${attention})
  target_compile_options(dpo_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_include_directories(dpo_cuda SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
  target_link_libraries(dpo_cuda PRIVATE CUDA::cudart_static CUDA::cublasLt ${CUDNN_LIBRARY} ${CUDA_nvrtc_LIBRARY})
  file(GLOB deltanet CONFIGURE_DEPENDS cuda/deltanet/*.cu)
  target_sources(dpo_cuda PRIVATE ${deltanet})
  set(launcher launcher.cuh)
  if(Kokkos_ENABLE_CUDA)
    set(launcher kokkos_launcher.cuh)
    target_link_libraries(dpo_cuda PRIVATE Kokkos::kokkos)
    # Such a Kokkos's headers are for nvcc alone.
    set_source_files_properties(portable/backend.cpp PROPERTIES LANGUAGE CUDA)
    set_property(SOURCE portable/backend.cpp cuda/backend.cu PROPERTY COMPILE_OPTIONS --extended-lambda
      --expt-relaxed-constexpr -Xcompiler=${OpenMP_CXX_FLAGS})
  endif()
  set_property(SOURCE cuda/backend.cu PROPERTY COMPILE_DEFINITIONS DPO_HPC_LAUNCHER="kernels/cuda/${launcher}")
  # The frontend only builds graphs; optimizing it triples its compile time and gains nothing.
  set_source_files_properties(cuda/attention/cudnn_graphs.cpp PROPERTIES
    COMPILE_OPTIONS -O0 COMPILE_DEFINITIONS "CUDNN_FRONTEND_SKIP_JSON_LIB;DPO_HPC_OLDEST_CUDNN=${DPO_HPC_OLDEST_CUDNN}")
else()
  add_library(dpo_cuda STATIC cuda/absent.cpp cuda/attention/choice.cpp)
endif()
target_link_libraries(dpo_cuda PUBLIC dpo_kernels)
