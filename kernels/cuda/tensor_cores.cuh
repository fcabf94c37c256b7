// The instructions of sm80 that kernels on its tensor cores are made of.
#pragma once

#include <cstdint>

namespace dpo::cuda {

/// Two bf16 values; the first is in the low half.
using Pair = std::uint32_t;

__device__ __forceinline__ Pair pair_of(float first, float second) {
  Pair pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ float first_of(Pair pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float second_of(Pair pair) { return __uint_as_float(pair & 0xFFFF0000U); }

/// [upper; lower] += A B, for A of 16 x 16 and B of 16 x 8. Of each 8 x 8 quarter of A and of the sums, lane l has row
/// l / 4 and the two columns from l % 4 * 2. A's quarters go down, then across. B is held as its transpose would be.
__device__ __forceinline__ void mma(float (&upper)[2], float (&lower)[2], const Pair (&a)[4], Pair b0, Pair b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Loads four 8 x 8 matrices from shared memory, as mma() takes them. Lane l points at row l % 8 of matrix l / 8.
template <bool Transposes>
__device__ __forceinline__ void load_matrices(Pair (&to)[4], std::uint32_t row) {
  if constexpr (Transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
  }
}

/// Of an 8 x 8 matrix, as mma() takes it.
__device__ __forceinline__ Pair transpose(Pair pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Starts to bring a line into L2.
__device__ __forceinline__ void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

/// Starts a copy of 4 or 16 bytes to shared memory. Unless the source `exists`, it is not read and zeros arrive.
template <int Bytes>
__device__ __forceinline__ void start_copy(std::uint32_t to, const void* from, bool exists) {
  if constexpr (Bytes == 16) {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}" ::"r"(to),
                 "l"(from), "r"(int{exists}));
  } else {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}" ::"r"(to),
                 "l"(from), "r"(int{exists}));
  }
}

/// Likewise for 16 bytes, of which only the first so many are read.
__device__ __forceinline__ void start_partial_copy(std::uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}

/// Makes a batch of the copies that this thread has started since the last one.
__device__ __forceinline__ void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's batches but the latest so many.
template <int Latest>
__device__ __forceinline__ void finish_batches_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
}

/// Waits for the copies that this thread has started.
__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// __syncthreads() for some warps of a block. A team's number is below 15.
template <int Threads>
__device__ __forceinline__ void synchronize_team(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(Threads) : "memory");
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Within 2^-11 of the result, which is finer than bf16.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace dpo::cuda
