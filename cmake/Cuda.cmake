# Sets DPO_HPC_HAS_CUDA, and finds cuDNN, its frontend headers and NCCL.
set(DPO_HPC_HAS_CUDA OFF)
if(NOT DPO_HPC_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(NOT DPO_HPC_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "DPO_HPC_CUDA is on, but nvcc was not found. Put the CUDA Toolkit's bin folder on PATH.")
  endif()
  message(STATUS "No nvcc: building for the CPU only")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90) # sm_80 code also runs on 8.6 and 8.9; PTX serves later cards
endif()
enable_language(CUDA)
# CUDA follows CMAKE_CXX_STANDARD, but before 3.25.2 CMake does not know the flag for it.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
find_package(CUDAToolkit REQUIRED)

set(hints ${CUDAToolkit_LIBRARY_DIR}/.. ${PROJECT_SOURCE_DIR}/.deps ENV CUDNN_ROOT ENV NCCL_ROOT)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${hints} PATH_SUFFIXES include nvidia/cudnn/include REQUIRED)
find_library(CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${hints} PATH_SUFFIXES lib nvidia/cudnn/lib REQUIRED)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${hints} PATH_SUFFIXES include REQUIRED)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${hints} PATH_SUFFIXES include nvidia/nccl/include REQUIRED)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${hints} PATH_SUFFIXES lib nvidia/nccl/lib REQUIRED)
set(DPO_HPC_HAS_CUDA ON)
