dpo_room(dpo_mpi . PUBLIC dpo_kernels PRIVATE MPI::MPI_C fmt::fmt)
target_compile_definitions(dpo_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
