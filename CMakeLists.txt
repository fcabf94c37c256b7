cmake_minimum_required(VERSION 3.22)
project(dpo_hpc VERSION 0.1.0 LANGUAGES C CXX)

option(DPO_HPC_TESTS "Build the tests" ON)
option(DPO_HPC_WERROR "Treat warnings as errors" OFF)
set(DPO_HPC_CUDA AUTO CACHE STRING "Build the GPU back end: AUTO (when nvcc is found), ON or OFF")
set(DPO_HPC_ARROW AUTO CACHE STRING "Read Parquet and Arrow files: AUTO (when Arrow is found), ON or OFF")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Arrow.cmake)
include(cmake/Cuda.cmake)
include(cmake/Room.cmake)

add_subdirectory(kernels)
add_subdirectory(mpi)
add_subdirectory(io)
add_subdirectory(src)

if(DPO_HPC_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
