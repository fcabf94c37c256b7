dpo_room(dpo_config config PUBLIC dpo_io PRIVATE Boost::program_options PkgConfig::Yaml)
file(GLOB recipe_readers CONFIGURE_DEPENDS config/recipes/*.cpp)
target_sources(dpo_config PRIVATE ${recipe_readers})
dpo_room(dpo_model model PUBLIC dpo_io PRIVATE PkgConfig::Oniguruma)
dpo_room(dpo_data data PUBLIC dpo_config dpo_model dpo_mpi dpo_tokenizer dpo_chat dpo_tables
  PRIVATE dpo_hub Boost::headers Threads::Threads PkgConfig::XxHash)
dpo_room(dpo_zero zero PUBLIC dpo_model dpo_mpi PRIVATE Threads::Threads PkgConfig::XxHash)
dpo_room(dpo_plan plan PUBLIC dpo_data dpo_zero)
dpo_room(dpo_run run PUBLIC dpo_config dpo_model dpo_hdf5 dpo_hub
  PRIVATE Boost::headers Threads::Threads PkgConfig::XxHash)
target_include_directories(dpo_run SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
dpo_room(dpo_train train PUBLIC dpo_plan dpo_run dpo_portable dpo_cuda dpo_nccl PRIVATE PkgConfig::XxHash)

include(../cmake/ReportPage.cmake)
dpo_room(dpo_report report PUBLIC dpo_data dpo_run PRIVATE HDF5::HDF5)
dpo_report_page(${CMAKE_CURRENT_BINARY_DIR}/page)
target_include_directories(dpo_report SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/page)

include(../cmake/BuildFacts.cmake)
file(GLOB commands CONFIGURE_DEPENDS cli/*.cpp)
add_executable(dpo_hpc ${commands})
target_link_libraries(dpo_hpc PRIVATE dpo_build_facts dpo_report dpo_train)
set_target_properties(dpo_hpc PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
