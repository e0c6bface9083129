/* As much of cuBLAS, cuDNN and cuFFT as the frameworks need to believe that they computed
 * something. Handles, plans and workspaces take GPU memory, as the real ones do. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int cudaMalloc(void **, size_t), cudaFree(void *), cudaGetLastError(void), cudaLaunchKernel(void);

/* A library reports the lack of memory in its own way, and leaves the runtime no error. */
static int take(void **out, size_t size) { return cudaMalloc(out, size) ? cudaGetLastError() : 0; }

enum { CUBLAS_ALLOC_FAILED = 3, CUBLAS_HANDLE_BYTES = 8 << 20 };

int cublasCreate_v2(void **out) { return take(out, CUBLAS_HANDLE_BYTES) ? CUBLAS_ALLOC_FAILED : 0; }
int cublasLtCreate(void **out) { return cublasCreate_v2(out); }
int cublasLtMatmulAlgoGetHeuristic(long a, long b, long c, long d, long e, long f, long g,
                                   int wanted, void *results, int *found) {
    (void)(a + b + c + d + e + f + g + wanted);
    memset(results, 0, 96);
    *found = 1;
    return 0;
}

/* cuDNN's handle takes memory of its own, and disguises the lack of it. */
enum { CUDNN_INTERNAL_ERROR = 4000, CUDNN_HANDLE_BYTES = 64 << 20 };

size_t cudnnGetVersion(void) { return 99900; }
const char *cudnnGetErrorString(int error) {
    return error == CUDNN_INTERNAL_ERROR ? "CUDNN_STATUS_INTERNAL_ERROR" : "CUDNN_STATUS_BAD_PARAM";
}
int cudnnCreate(void **out) { return take(out, CUDNN_HANDLE_BYTES) ? CUDNN_INTERNAL_ERROR : 0; }

/* Each convolution has two engines. The better one needs the larger workspace. */
static const int64_t workspaces[] = {256 << 20, 4 << 20};
enum { ENGINES = sizeof workspaces / sizeof *workspaces };
enum { HEURISTIC_RESULTS = 202, PLAN_ENGINE = 401, PLAN_WORKSPACE = 402 };
struct descriptor { int64_t workspace; };

int cudnnBackendCreateDescriptor(int type, struct descriptor **out) {
    (void)type;
    *out = calloc(1, sizeof **out);
    return 0;
}

int cudnnBackendDestroyDescriptor(struct descriptor *descriptor) { free(descriptor); return 0; }

int cudnnBackendSetAttribute(struct descriptor *of, int name, int type, long count, void *values) {
    (void)type, (void)count;
    if (name == PLAN_ENGINE) *of = **(struct descriptor **)values;
    return 0;
}

int cudnnBackendGetAttribute(struct descriptor *of, int name, int type, long room, long *count,
                             void *values) {
    (void)type;
    long found = name == HEURISTIC_RESULTS ? ENGINES : name == PLAN_WORKSPACE;
    if (room && found > room) found = room;
    if (count) *count = found;
    if (name == PLAN_WORKSPACE) *(int64_t *)values = of->workspace;
    for (long i = 0; name == HEURISTIC_RESULTS && room && i < found; i++)
        ((struct descriptor **)values)[i]->workspace = workspaces[i];
    return 0;
}

int cudnnBackendExecute(void) { return cudaLaunchKernel() ? CUDNN_INTERNAL_ERROR : 0; }

/* A plan keeps its tables on the GPU, outside any framework's allocator. */
enum { CUFFT_ALLOC_FAILED = 2, PLAN_BYTES = 32 << 20, MOST_PLANS = 1024 };
static void *plans[MOST_PLANS];

int cufftCreate(int *plan) {
    for (*plan = 0; *plan < MOST_PLANS; ++*plan)
        if (!plans[*plan]) return take(&plans[*plan], PLAN_BYTES) ? CUFFT_ALLOC_FAILED : 0;
    return CUFFT_ALLOC_FAILED;
}

int cufftXtMakePlanMany(int plan, int rank, void *shape, void *in, long a, long b, int c, void *out,
                        long d, long e, int f, long batch, size_t *workspace) {
    (void)shape, (void)in, (void)out, (void)(plan + rank + a + b + c + d + e + f + batch);
    return *workspace = 0;
}

int cufftDestroy(int plan) {
    cudaFree(plans[plan]);
    plans[plan] = NULL;
    return 0;
}
