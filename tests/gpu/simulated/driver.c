/* What TensorFlow and XLA ask of libcuda beyond the simulator's book-keeping.
 * Copies are real, and a launched kernel does nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuCtxSynchronize(void), cuStreamQuery(void), cuLaunchKernel(void);
int cuMemsetD8_v2(uint64_t, unsigned char, size_t), cuMemcpy(void *, const void *, size_t);

int cuDeviceGetAttribute(int *value, int attribute) {
    enum { GRID_X = 5, GRID_Y, GRID_Z, SHARED_MEMORY, WARP = 10, INTEGRATED = 18, ECC = 32,
           MAJOR = 75, MINOR, RDMA = 110, POOLS = 115 };
    switch (attribute) {
    case GRID_X: *value = INT32_MAX; break;
    case GRID_Y: case GRID_Z: *value = 65535; break;
    case SHARED_MEMORY: *value = 48 << 10; break;
    case WARP: *value = 32; break;
    case MAJOR: *value = 8; break;
    case MINOR: *value = 6; break;
    case INTEGRATED: case ECC: case RDMA: case POOLS: *value = 0; break;
    default: *value = 1024;
    }
    return 0;
}

int cuDeviceGetPCIBusId(char *out, int size, int device) {
    snprintf(out, size, "0000:%02x:00.0", device + 1);
    return 0;
}

static const struct error { int code; const char *name, *text; } errors[] = {
    {1, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "an illegal memory access was encountered"},
    {710, "CUDA_ERROR_ASSERT", "device-side assert triggered"},
    {801, "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {0, "CUDA_ERROR_UNKNOWN", "unknown error"},
};

static const struct error *error_with(int code) {
    const struct error *error = errors;
    while (error->code && error->code != code) error++;
    return error;
}

int cuGetErrorName(int code, const char **out) { *out = error_with(code)->name; return 0; }
int cuGetErrorString(int code, const char **out) { *out = error_with(code)->text; return 0; }

int cuMemsetD8Async(uint64_t to, unsigned char value, size_t size) {
    return cuMemsetD8_v2(to, value, size);
}

/* Only a pattern that repeats one byte can be set. */
int cuMemsetD32Async(uint64_t to, uint32_t value, size_t count) {
    return value == (value & 0xFF) * 0x01010101 ? cuMemsetD8_v2(to, value, 4 * count) : 801;
}

#define COPY(name) int name(char *to, const char *from, size_t n) { return cuMemcpy(to, from, n); }
COPY(cuMemcpyHtoDAsync_v2) COPY(cuMemcpyDtoHAsync_v2)
COPY(cuMemcpyDtoDAsync_v2) COPY(cuMemcpyAsync)

int cuLaunchKernelEx(void) { return cuLaunchKernel(); }
int cuStreamSynchronize(void) { return cuCtxSynchronize(); }
int cuEventSynchronize(void) { return cuCtxSynchronize(); }
int cuEventQuery(void) { return cuStreamQuery(); }
int cuStreamIsCapturing(void *stream, int *status) { (void)stream; return *status = 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 2; return 0; }

/* A copy has finished when its call returns, so whatever waits for it can run at once. */
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    (void)stream;
    function(argument);
    return 0;
}

int new_handle(uintptr_t *out) {
    static uintptr_t last = 4096;
    *out = __sync_add_and_fetch(&last, 16);
    return 0;
}
#define HANDLE(name) int name(uintptr_t *out) { return new_handle(out); }
HANDLE(cuStreamCreate) HANDLE(cuStreamCreateWithPriority) HANDLE(cuEventCreate)
HANDLE(cuModuleLoadData) HANDLE(cuModuleLoadDataEx) HANDLE(cuModuleLoadFatBinary)
HANDLE(cuModuleGetFunction)

static int unsupported(void) { return 801; }

/* A statically linked CUDA runtime, such as CuPy's, starts from these undocumented tables. */
int cuGetExportTable(void) { return unsupported(); }

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    (void)version, (void)flags;
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    *out = dlsym(self, second) ?: dlsym(self, name) ?: (void *)unsupported;
    if (status) *status = 0;
    return 0;
}
