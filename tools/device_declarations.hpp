// What nvcc alone declares, so that clang-tidy can read the Hopper kernels as C++. It cannot check
// PTX operands, so inline assembly is dropped.
#pragma once

#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>

#undef __launch_bounds__
#undef __cluster_dims__
#undef __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__
#define asm(...)
#define volatile(...) ("")

template <class T>
T __shfl_sync(unsigned, T, int);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
template <class T>
T __shfl_up_sync(unsigned, T, unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __reduce_max_sync(unsigned, unsigned);
void __syncwarp();
void __syncthreads();
void __nanosleep(unsigned);
size_t __cvta_generic_to_shared(const void*);
float __uint_as_float(unsigned);
unsigned __float_as_uint(float);
int __float2int_rn(float);
float __saturatef(float);
unsigned __funnelshift_l(unsigned, unsigned, unsigned);
unsigned __vmaxu2(unsigned, unsigned);
int atomicMax(int*, int);
template <class T>
T atomicAdd(T*, T);
