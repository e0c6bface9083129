/* The CUDA runtime over the simulated driver. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

int cuInit(unsigned), cuDriverGetVersion(int *), cuDeviceGetCount(int *);
int cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuDeviceGetName(char *, int, int), cuDeviceGetUuid_v2(char *, int);
int cuDeviceTotalMem_v2(size_t *, int), cuDeviceGetAttribute(int *, int);
int cuMemGetInfo_v2(size_t *, size_t *), cuMemAlloc_v2(void **, size_t), cuMemFree_v2(void *);
int cuMemAllocManaged(void **, size_t, unsigned);
int cuMemcpy(void *, const void *, size_t), cuMemsetD8_v2(void *, unsigned char, size_t);
int cuGetErrorString(int, const char **), cuDeviceGetPCIBusId(char *, int, int);
int cuGetProcAddress_v2(const char *, void **, int, uint64_t, int *), new_handle(void **);
int cuMemHostAlloc(void **, size_t), cuLaunchKernel(void), cuCtxSynchronize(void);
int cuStreamQuery(void), cuMemFreeHost(void *);

enum { OUT_OF_MEMORY = 2, INVALID_DEVICE = 101 };
static void *contexts[32];
static __thread int device, last_error;

#define TRY(call) do { int error = call; if (error) return last_error = error; } while (0)

/* Creates the context on first use, and blocks while the process is parked. */
static int enter(void) {
    TRY(cuInit(0));
    if (!contexts[device]) TRY(cuDevicePrimaryCtxRetain(&contexts[device], device));
    return cuCtxSetCurrent(contexts[device]);
}
#define ON_DEVICE(call) { TRY(enter()); TRY(call); return 0; }

int cudaPeekAtLastError(void) { return last_error; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
const char *cudaGetErrorString(int error) { const char *s; cuGetErrorString(error, &s); return s; }
const char *cudaGetErrorName(int error) {
    return error == OUT_OF_MEMORY ? "cudaErrorMemoryAllocation" : "cudaErrorUnknown";
}

int cudaDriverGetVersion(int *out) { return cuDriverGetVersion(out); }
int cudaRuntimeGetVersion(int *out) { return cuDriverGetVersion(out); }
int cudaGetDeviceCount(int *out) { *out = 0; TRY(cuInit(0)); return cuDeviceGetCount(out); }
int cudaGetDevice(int *out) { TRY(cuInit(0)); *out = device; return 0; }
int cudaDeviceGetAttribute(int *out, int attribute) { return cuDeviceGetAttribute(out, attribute); }
int cudaDeviceGetPCIBusId(char *out, int n, int of) { return cuDeviceGetPCIBusId(out, n, of); }

/* Since CUDA 12 this creates the context. */
int cudaSetDevice(int ordinal) {
    int count;
    TRY(cudaGetDeviceCount(&count));
    if (ordinal < 0 || ordinal >= count) return last_error = INVALID_DEVICE;
    device = ordinal;
    return enter();
}

/* CUDA 13's cudaDeviceProp. Up to `minor`, CUDA 12's is the same. */
struct properties {
    char name[256], uuid[32];
    size_t total, shared_memory;
    int registers, warp, limits[6], grid[3], unread[3], major, minor;
    int more_limits[50], pci_bus, pci_device, pci_domain, last_limits[28];
};
_Static_assert(offsetof(struct properties, pci_bus) == 568, "as in CUDA 13");

int cudaGetDeviceProperties(struct properties *out, int ordinal) {
    for (size_t i = 0; i < sizeof *out / sizeof(int); i++) ((int *)out)[i] = 1024;
    out->shared_memory = 48 << 10, out->warp = 32, out->major = 8, out->minor = 6;
    out->grid[0] = INT32_MAX, out->grid[1] = out->grid[2] = 65535;
    out->pci_bus = ordinal + 1, out->pci_device = out->pci_domain = 0;
    TRY(cuInit(0));
    TRY(cuDeviceGetName(out->name, sizeof out->name, ordinal));
    TRY(cuDeviceGetUuid_v2(out->uuid, ordinal));
    return cuDeviceTotalMem_v2(&out->total, ordinal);
}

int cudaGetDeviceProperties_v2(struct properties *out, int ordinal) {
    TRY(cudaGetDeviceProperties(out, ordinal));
    memcpy(&out->pci_bus + 4, &out->pci_bus, 3 * sizeof(int)); /* Where CUDA 12 has them. */
    return 0;
}

int cudaMemGetInfo(size_t *room, size_t *total) ON_DEVICE(cuMemGetInfo_v2(room, total))
int cudaMalloc(void **out, size_t size) ON_DEVICE(cuMemAlloc_v2(out, size))
int cudaMallocManaged(void **out, size_t n, unsigned how) ON_DEVICE(cuMemAllocManaged(out, n, how))
int cudaFree(void *pointer) ON_DEVICE(pointer ? cuMemFree_v2(pointer) : 0)
int cudaHostAlloc(void **out, size_t size) ON_DEVICE(cuMemHostAlloc(out, size))
int cudaFreeHost(void *pointer) { return cuMemFreeHost(pointer); }
int cudaMemcpy(void *to, void *from, size_t size) ON_DEVICE(cuMemcpy(to, from, size))
int cudaMemcpyAsync(void *to, void *from, size_t size) ON_DEVICE(cuMemcpy(to, from, size))
int cudaMemset(void *to, int byte, size_t size) ON_DEVICE(cuMemsetD8_v2(to, byte, size))
int cudaMemsetAsync(void *to, int byte, size_t size) ON_DEVICE(cuMemsetD8_v2(to, byte, size))
int cudaPointerGetAttributes(void *out) { memset(out, 0, 24); return 0; }

int cudaDeviceSynchronize(void) ON_DEVICE(cuCtxSynchronize())
int cudaStreamSynchronize(void) ON_DEVICE(cuCtxSynchronize())
int cudaEventSynchronize(void) ON_DEVICE(cuCtxSynchronize())
int cudaStreamQuery(void) ON_DEVICE(cuStreamQuery())
int cudaEventQuery(void) ON_DEVICE(cuStreamQuery())
int cudaLaunchKernel(void) ON_DEVICE(cuLaunchKernel())
int cudaLaunchKernelExC(void) ON_DEVICE(cuLaunchKernel())
int __cudaLaunchKernel(void) ON_DEVICE(cuLaunchKernel())
int cudaStreamCreateWithPriority(void **out) ON_DEVICE(new_handle(out))
int cudaStreamCreateWithFlags(void **out) ON_DEVICE(new_handle(out))
int cudaEventCreateWithFlags(void **out) ON_DEVICE(new_handle(out))
int cudaDeviceGetStreamPriorityRange(int *low, int *high) { *low = 0, *high = -5; return 0; }
int cudaDeviceCanAccessPeer(int *can) { return *can = 0; }
int cudaStreamIsCapturing(void *stream, int *status) { (void)stream; return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { (void)stream; return *status = 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
void **__cudaRegisterFatBinary(void) { static void *none; return &none; }

struct kernel { size_t sizes[3]; int threads, registers, ptx, binary; };
int cudaFuncGetAttributes(struct kernel *out) {
    *out = (struct kernel){.threads = 1024, .registers = 32, .ptx = 86, .binary = 86};
    return 0;
}

int cudaGetDriverEntryPointByVersion(char *name, void **out, int version, long flags, int *status) {
    return cuGetProcAddress_v2(name, out, version, flags, status);
}
