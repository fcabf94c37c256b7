# Defines the library dpo_build_facts: what `--version` prints, and the job templates.
# Every build runs this file again as a script, which rewrites one small source file if a fact has changed.
if(CMAKE_SCRIPT_MODE_FILE)
  cmake_policy(VERSION 3.22)
  set(commit "")
  if(EXISTS ${root}/.git)
    execute_process(COMMAND git -C ${root} describe --always --dirty --abbrev=12 --exclude=*
      OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  if(commit STREQUAL "")
    set(commit unknown)
  endif()
  file(READ ${folder}/libraries.txt libraries)
  set(description "dpo_hpc ${version}\ncommit: ${commit}\n${libraries}")
  file(READ ${root}/jobs/slurm.sh slurm_template)
  file(READ ${root}/jobs/pbs.sh pbs_template)
  configure_file(${root}/cmake/build_facts.cpp.in ${folder}/build_facts.cpp @ONLY)
  return()
endif()

# dpo_header_version(VARIABLE HEADER PREFIX): "1.2.3", from the macros PREFIX_MAJOR, PREFIX_MINOR and PREFIX_PATCH*.
function(dpo_header_version variable header prefix)
  file(STRINGS ${header} numbers REGEX "^#define ${prefix}_(MAJOR|MINOR|PATCH|PATCHLEVEL) +[0-9]+")
  list(TRANSFORM numbers REPLACE "^#define [A-Z_]+ +([0-9]+).*" "\\1")
  list(JOIN numbers . numbers)
  set(${variable} ${numbers} PARENT_SCOPE)
endfunction()

function(dpo_describe_libraries file)
  string(REGEX MATCH "^[^,\n]*" mpi "${MPI_C_LIBRARY_VERSION_STRING}")
  set(gpu "none in this build")
  if(DPO_HPC_HAS_CUDA)
    file(GLOB cudnn_header ${CUDNN_INCLUDE_DIR}/cudnn_version*.h)
    list(GET cudnn_header 0 cudnn_header)
    dpo_header_version(cudnn ${cudnn_header} CUDNN)
    dpo_header_version(nccl ${NCCL_INCLUDE_DIR}/nccl.h NCCL)
    list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
    set(gpu "CUDA ${CUDAToolkit_VERSION}, cuDNN ${cudnn}, NCCL ${nccl}, architectures ${architectures}")
  endif()
  set(arrow "no Arrow")
  if(TARGET dpo_arrow)
    get_target_property(folder dpo_arrow INTERFACE_INCLUDE_DIRECTORIES)
    if(folder)
      dpo_header_version(Parquet_VERSION ${folder}/arrow/util/config.h ARROW_VERSION)
    endif()
    set(arrow "Arrow ${Parquet_VERSION}")
  endif()
  file(WRITE ${file}
    "compiler: ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, ${CMAKE_BUILD_TYPE}\n"
    "MPI: ${mpi}\n"
    "GPU: ${gpu}\n"
    "CPU: Kokkos ${Kokkos_VERSION}, OpenBLAS ${OpenBLAS_VERSION}\n"
    "files: HDF5 ${HDF5_VERSION}, ${arrow}, yaml-cpp ${Yaml_VERSION}, nlohmann-json ${nlohmann_json_VERSION}, "
    "xxHash ${XxHash_VERSION}\n"
    "text: Oniguruma ${Oniguruma_VERSION}, utf8proc ${Utf8proc_VERSION}, fmt ${fmt_VERSION}, Boost ${Boost_VERSION}\n"
    "network: curl ${CURL_VERSION_STRING}, OpenSSL ${OPENSSL_VERSION}")
endfunction()

set(facts_folder ${PROJECT_BINARY_DIR}/build_facts)
dpo_describe_libraries(${facts_folder}/libraries.txt)
add_custom_target(dpo_refresh_build_facts
  COMMAND ${CMAKE_COMMAND} -Droot=${PROJECT_SOURCE_DIR} -Dfolder=${facts_folder} -Dversion=${PROJECT_VERSION}
    -P ${CMAKE_CURRENT_LIST_FILE}
  BYPRODUCTS ${facts_folder}/build_facts.cpp
  COMMENT "Noting the commit"
  VERBATIM)
add_library(dpo_build_facts STATIC ${facts_folder}/build_facts.cpp)
target_link_libraries(dpo_build_facts PUBLIC dpo_common)
add_dependencies(dpo_build_facts dpo_refresh_build_facts)
