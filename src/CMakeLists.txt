dpo_room(dpo_config config PUBLIC dpo_io PRIVATE Boost::program_options PkgConfig::Yaml)
dpo_room(dpo_model model PUBLIC dpo_io PRIVATE PkgConfig::Oniguruma)
dpo_room(dpo_data data PUBLIC dpo_config dpo_model dpo_mpi dpo_tokenizer dpo_chat dpo_tables
  PRIVATE dpo_hub Boost::headers Threads::Threads PkgConfig::XxHash)
dpo_room(dpo_zero zero PUBLIC dpo_model dpo_mpi PRIVATE Threads::Threads)
dpo_room(dpo_plan plan PUBLIC dpo_data dpo_zero)
dpo_room(dpo_run run PUBLIC dpo_config dpo_model dpo_hdf5 dpo_hub PRIVATE Threads::Threads PkgConfig::XxHash)
dpo_room(dpo_train train PUBLIC dpo_plan dpo_run dpo_portable dpo_cuda dpo_nccl)

file(GLOB commands CONFIGURE_DEPENDS cli/*.cpp)
add_executable(dpo_hpc ${commands})
target_link_libraries(dpo_hpc PRIVATE dpo_train)
target_compile_definitions(dpo_hpc PRIVATE DPO_HPC_VERSION="${PROJECT_VERSION}")
set_target_properties(dpo_hpc PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
