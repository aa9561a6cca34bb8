// The part of the CUDA driver API that Burnish uses, as version 12.3 declares it, so that building needs no toolkit.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BN_DRIVER_VERSION 12030

typedef struct {
  _Alignas(64) uint64_t words[16];
} bn_tensor_map;

typedef struct {
  int id;
  _Alignas(8) int value[16];
} bn_launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  bn_launch_attribute *attributes;
  unsigned attribute_count;
} bn_launch_config;

typedef struct {
  void *function;
  unsigned grid[3], block[3], shared;
  void **parameters, **extra;
  void *kernel, *context;
} bn_kernel_node;

typedef struct {
  uint8_t from_port, to_port, type, reserved[5];
} bn_graph_edge;

enum {
  BN_CU_OUT_OF_MEMORY = 2,
  BN_CU_PROCESSOR_COUNT = 16,
  BN_CU_L2_SIZE = 38,
  BN_CU_MAJOR = 75,
  BN_CU_MINOR = 76,
  BN_CU_SHARED_LIMIT = 97,
  BN_CU_FUNCTION_SHARED_LIMIT = 8,
  BN_CU_FUNCTION_CARVEOUT = 9,

  BN_CU_LAUNCH_OVERLAPS = 6,
  BN_CU_PORT_PROGRAMMATIC = 1,
  BN_CU_EDGE_PROGRAMMATIC = 1,
  BN_CU_HOST_PORTABLE_MAPPED = 3,
  BN_CU_MAP_UINT16 = 1,
  BN_CU_MAP_TFLOAT32 = 11,
  BN_CU_MAP_SWIZZLE_128 = 3,
  BN_CU_MAP_PROMOTE_128 = 2,
};

// Handles and device addresses are all pointers here.
// clang-format off
#define BN_DRIVER_CALLS(X)                                                                                           \
  X(cuInit, unsigned)                                                                                                \
  X(cuGetErrorString, int, const char **)                                                                            \
  X(cuDriverGetVersion, int *)                                                                                       \
  X(cuDeviceGetCount, int *)                                                                                         \
  X(cuDeviceGet, int *, int)                                                                                         \
  X(cuDeviceGetName, char *, int, int)                                                                               \
  X(cuDeviceGetAttribute, int *, int, int)                                                                           \
  X(cuDevicePrimaryCtxRetain, void **, int)                                                                          \
  X(cuCtxPushCurrent, void *)                                                                                        \
  X(cuCtxPopCurrent, void **)                                                                                        \
  X(cuCtxSynchronize, void)                                                                                          \
  X(cuMemAlloc, void **, size_t)                                                                                     \
  X(cuMemFree, void *)                                                                                               \
  X(cuMemHostAlloc, void **, size_t, unsigned)                                                                       \
  X(cuMemFreeHost, void *)                                                                                           \
  X(cuMemcpyAsync, void *, const void *, size_t, void *)                                                             \
  X(cuMemsetD8Async, void *, unsigned char, size_t, void *)                                                          \
  X(cuModuleLoadData, void **, const void *)                                                                         \
  X(cuModuleUnload, void *)                                                                                          \
  X(cuModuleGetFunction, void **, void *, const char *)                                                              \
  X(cuFuncSetAttribute, void *, int, int)                                                                            \
  X(cuLaunchKernelEx, const bn_launch_config *, void *, void **, void **)                                            \
  X(cuStreamSynchronize, void *)                                                                                     \
  X(cuStreamIsCapturing, void *, int *)                                                                              \
  X(cuGraphCreate, void **, unsigned)                                                                                \
  X(cuGraphAddKernelNode, void **, void *, void *const *, size_t, const bn_kernel_node *)                            \
  X(cuGraphAddDependencies, void *, void *const *, void *const *, const bn_graph_edge *, size_t)                     \
  X(cuGraphInstantiateWithFlags, void **, void *, unsigned long long)                                                \
  X(cuGraphExecKernelNodeSetParams, void *, void *, const bn_kernel_node *)                                          \
  X(cuGraphLaunch, void *, void *)                                                                                   \
  X(cuGraphExecDestroy, void *)                                                                                      \
  X(cuGraphDestroy, void *)                                                                                          \
  X(cuTensorMapEncodeTiled, bn_tensor_map *, int, uint32_t, void *, const uint64_t *, const uint64_t *,              \
    const uint32_t *, const uint32_t *, int, int, int, int)                                                          \
  X(cuTensorMapEncodeIm2col, bn_tensor_map *, int, uint32_t, void *, const uint64_t *, const uint64_t *,             \
    const int *, const int *, uint32_t, uint32_t, const uint32_t *, int, int, int, int)
// clang-format on

#define BN_DRIVER_MEMBER(name, ...) int (*name)(__VA_ARGS__);
typedef struct {
  BN_DRIVER_CALLS(BN_DRIVER_MEMBER)
} bn_driver_calls;

// Filled by bn_load_driver.
extern bn_driver_calls bn_driver;

// Loads and starts the driver, once. Gives NULL, or what is wrong.
const char *bn_load_driver(void);
// Fails unless `result` is 0.
void bn_check_driver(int result, const char *call);

// The driver's result for a call made in `context`. The caller's own context is current again afterwards.
#define BN_TRY_DRIVER(context, name, ...)                  \
  __extension__({                                          \
    void *popped;                                          \
    int call_result = bn_driver.cuCtxPushCurrent(context); \
    if (!call_result) {                                    \
      call_result = bn_driver.name(__VA_ARGS__);           \
      bn_driver.cuCtxPopCurrent(&popped);                  \
    }                                                      \
    call_result;                                           \
  })
#define BN_DRIVER(context, name, ...) bn_check_driver(BN_TRY_DRIVER(context, name, __VA_ARGS__), #name)
