/* libcuda.so.1: contexts, allocations and checkpointing. An allocation is host memory that
 * takes no RAM until something other than zeros is written to it. */
#include "machine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, OPERATING_SYSTEM = 304,
    ILLEGAL_STATE = 401, NOT_READY = 600, NOT_SUPPORTED = 801, DRIVER_MISMATCH = 803,
};
#define NVML_VERSION_MISMATCH 18
#define CONTEXT_BYTES (300L << 20)
#define POLL_MS 10

struct context { int device, users; };
struct allocation { uint64_t start; int64_t size, *account; int device; };

static struct client *self;
static struct context contexts[MAX_DEVICES]; /* By CUDA's ordinal. */
static int visible_count;
static __thread struct context *current;
static struct allocation *allocations;
static size_t allocation_count;

static int lock_when_running(void) {
    for (;; sleep_ms(POLL_MS)) {
        int lock = lock_machine();
        if (self->state == RUNNING && !machine->cuda_hangs) return lock;
        unlock_machine(&lock);
    }
}

/* CUDA is unusable in a forked child, and blocks in a process that is locked or parked. */
#define CALL \
    if (!self || self->pid != getpid()) return NOT_INITIALIZED; \
    int machine_lock __attribute__((cleanup(unlock_machine))) = lock_when_running()
#define CALL_ON(ordinal) CALL; if (ordinal < 0 || ordinal >= visible_count) return INVALID_DEVICE
#define CALL_IN_CONTEXT CALL; if (!current || !current->users) return INVALID_CONTEXT

static void map_file(int file) { mmap(NULL, 4096, PROT_NONE, MAP_SHARED, file, 0); }
static bool is_slice(int device) { return machine->devices[device].card != device; }

static bool lists_slices(void) { return machine->driver_version >= VERSION(570, 0, 0); }

static int fastest_first(const void *left, const void *right) {
    int a = *(const int *)left, b = *(const int *)right;
    int difference = machine->devices[b].speed - machine->devices[a].speed;
    return difference ? difference : a - b;
}

/* The device that one entry of CUDA_VISIBLE_DEVICES names, or -1. */
static int named_device(const char *name, const int *cards, int card_count) {
    char *end;
    long position = strtol(name, &end, 10);
    if (end != name) return position >= 0 && position < card_count ? cards[position] : -1;
    int found = -1, matches = 0;
    for (int i = 0; i < machine->device_count; i++)
        if (!strncmp(machine->devices[i].uuid, name, strlen(name))) found = i, matches++;
    return matches == 1 ? found : -1;
}

static int select_devices(int *chosen) {
    int cards[MAX_DEVICES], card_count = 0, count = 0;
    for (int i = 0; i < machine->device_count; i++) {
        bool is_listed = lists_slices() ? !machine->devices[i].sliced : !is_slice(i);
        if (is_listed && !machine->devices[i].error) cards[card_count++] = i;
    }
    const char *order = getenv("CUDA_DEVICE_ORDER"), *selection = getenv("CUDA_VISIBLE_DEVICES");
    if (!order || strcmp(order, "PCI_BUS_ID"))
        qsort(cards, card_count, sizeof *cards, fastest_first);
    if (!selection) {
        memcpy(chosen, cards, card_count * sizeof *cards);
        return card_count;
    }
    char names[4096], *rest = names;
    snprintf(names, sizeof names, "%s", selection);
    for (char *name; (name = strsep(&rest, ",")) && *name;) {
        int device = named_device(name, cards, card_count);
        if (device < 0) break;
        for (int i = 0; i < count; i++)
            if (chosen[i] == device) return 0;
        chosen[count++] = device;
    }
    return count;
}

/* Before driver 570, a process that can see a MIG slice gets that one alone. */
static int first_slice(const int *chosen, int count) {
    for (int i = 0; i < count; i++)
        for (int slice = 0; slice < machine->device_count; slice++) {
            int card = machine->devices[slice].card;
            if (is_slice(slice) && (chosen[i] == slice || chosen[i] == card)) return slice;
        }
    return -1;
}

int cuInit(unsigned flags) {
    if (flags) return INVALID_VALUE;
    if (self) return self->pid == getpid() ? SUCCESS : NOT_INITIALIZED;
    if (!attach()) return NO_DEVICE;
    if (machine->error == NVML_VERSION_MISMATCH) return DRIVER_MISMATCH;
    if (machine->error) return NO_DEVICE;
    WITH_MACHINE;
    if (self) return SUCCESS; /* Another thread came first. */
    int chosen[MAX_DEVICES], count = select_devices(chosen), slice = first_slice(chosen, count);
    if (!count) return NO_DEVICE;
    if (slice >= 0 && !lists_slices()) chosen[0] = slice, count = 1;
    for (int i = 0; i < count; i++) contexts[i].device = chosen[i];
    visible_count = count;
    map_file(open_file("dev/nvidia-uvm"));
    self = claim_client();
    return self ? SUCCESS : OUT_OF_MEMORY;
}

int cuDriverGetVersion(int *out) { *out = attach() ? cuda_version() : 0; return SUCCESS; }
int cuDeviceGetCount(int *out) { CALL; *out = visible_count; return SUCCESS; }
int cuDeviceGet(int *out, int ordinal) { CALL_ON(ordinal); *out = ordinal; return SUCCESS; }

static const struct device *gpu_at(int ordinal) {
    return &machine->devices[contexts[ordinal].device];
}

int cuDeviceGetUuid_v2(unsigned char out[16], int ordinal) {
    CALL_ON(ordinal);
    const char *text = gpu_at(ordinal)->uuid + strlen("GPU");
    for (int i = 0; i < 16; i++, text += 2) {
        if (*text == '-') text++;
        sscanf(text, "%2hhx", &out[i]);
    }
    return SUCCESS;
}

int cuDeviceGetName(char *out, int size, int ordinal) {
    CALL_ON(ordinal);
    snprintf(out, size, "%s", gpu_at(ordinal)->name);
    return SUCCESS;
}

int cuDeviceTotalMem_v2(size_t *out, int ordinal) {
    CALL_ON(ordinal);
    *out = gpu_at(ordinal)->total - gpu_at(ordinal)->reserved;
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(struct context **out, int ordinal) {
    CALL_ON(ordinal);
    struct context *context = &contexts[ordinal];
    if (!context->users) {
        if (gpu_at(ordinal)->exclusive && used_bytes(context->device)) return DEVICE_UNAVAILABLE;
        if (free_bytes(context->device) < CONTEXT_BYTES) return OUT_OF_MEMORY;
        self->bytes[context->device] = CONTEXT_BYTES;
        map_file(open_device(context->device));
    }
    context->users++;
    *out = context;
    return SUCCESS;
}

static void discard(struct allocation *allocation) {
    munmap((void *)allocation->start, allocation->size);
    *allocation->account -= allocation->size;
    allocation->size = 0;
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    CALL_ON(ordinal);
    struct context *context = &contexts[ordinal];
    if (!context->users) return INVALID_CONTEXT;
    if (--context->users) return SUCCESS;
    for (size_t i = 0; i < allocation_count; i++)
        if (allocations[i].device == context->device) discard(&allocations[i]);
    self->bytes[context->device] = 0;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    CALL_ON(ordinal);
    *flags = 0, *active = contexts[ordinal].users > 0;
    return SUCCESS;
}

int cuCtxSetCurrent(struct context *context) { CALL; current = context; return SUCCESS; }
int cuCtxGetCurrent(struct context **out) { CALL; *out = current; return SUCCESS; }
int cuCtxGetDevice(int *out) { CALL_IN_CONTEXT; *out = current - contexts; return SUCCESS; }
int cuCtxSynchronize(void) { CALL_IN_CONTEXT; return SUCCESS; }

int cuMemGetInfo_v2(size_t *room, size_t *total) {
    CALL_IN_CONTEXT;
    const struct device *gpu = &machine->devices[current->device];
    *room = free_bytes(current->device), *total = gpu->total - gpu->reserved;
    return SUCCESS;
}

static int allocate(uint64_t *pointer, size_t size, int64_t *accounts) {
    if (!size) return INVALID_VALUE;
    if (size > (size_t)free_bytes(current->device)) return OUT_OF_MEMORY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    size_t slot = 0;
    while (slot < allocation_count && allocations[slot].size) slot++;
    if (slot == allocation_count)
        allocations = realloc(allocations, ++allocation_count * sizeof *allocations);
    int device = current->device;
    *pointer = (uint64_t)start;
    allocations[slot] = (struct allocation){*pointer, size, &accounts[device], device};
    accounts[device] += size;
    return SUCCESS;
}

static struct allocation *allocation_at(uint64_t pointer, size_t size) {
    for (struct allocation *each = allocations; each < allocations + allocation_count; each++)
        if (each->start <= pointer && pointer + size <= each->start + each->size) return each;
    return NULL;
}

int cuMemAlloc_v2(uint64_t *pointer, size_t size) {
    CALL_IN_CONTEXT;
    return allocate(pointer, size, self->bytes);
}

/* Managed memory fills the GPU, but NVML leaves it out of the process's figure. */
int cuMemAllocManaged(uint64_t *pointer, size_t size, unsigned flags) {
    CALL_IN_CONTEXT;
    return flags ? allocate(pointer, size, self->managed) : INVALID_VALUE;
}

int cuMemFree_v2(uint64_t pointer) {
    CALL;
    struct allocation *allocation = allocation_at(pointer, 1);
    if (!allocation) return INVALID_VALUE;
    discard(allocation);
    return SUCCESS;
}

int cuMemsetD8_v2(uint64_t pointer, unsigned char value, size_t size) {
    CALL_IN_CONTEXT;
    /* Whole pages are zeroed by giving them back. */
    uint64_t page = getpagesize(), end = pointer + size;
    uint64_t first = (pointer + page - 1) & -page, last = end & -page;
    if (value || first >= last) first = last = end;
    memset((void *)pointer, value, first - pointer);
    madvise((void *)first, last - first, MADV_DONTNEED);
    memset((void *)last, value, end - last);
    self->worked_at[current->device] = now_us();
    return SUCCESS;
}

/* Pages that are equal already are skipped, so gigabytes of zeros cost no RAM. */
static void copy(char *to, const char *from, size_t size) {
    for (size_t at = 0, step; at < size; at += step) {
        step = size - at < 4096 ? size - at : 4096;
        if (memcmp(to + at, from + at, step)) memmove(to + at, from + at, step);
    }
}

int cuMemcpy(void *to, const void *from, size_t size) { copy(to, from, size); return SUCCESS; }

int cuMemcpyDtoH_v2(void *target, uint64_t pointer, size_t size) {
    CALL_IN_CONTEXT;
    memmove(target, (void *)pointer, size);
    return SUCCESS;
}

int cuMemcpyHtoD_v2(uint64_t pointer, const void *source, size_t size) {
    CALL_IN_CONTEXT;
    copy((char *)pointer, source, size);
    return SUCCESS;
}

int cuMemHostAlloc(void **out, size_t size) { return posix_memalign(out, 4096, size); }
int cuMemFreeHost(void *pointer) { free(pointer); return SUCCESS; }

static struct client *client_of(int pid) {
    for (int slot = 0; pid > 0 && slot < machine->client_count; slot++)
        if (creator_of(&machine->clients[slot]) == pid) return &machine->clients[slot];
    return NULL;
}

static int refusal(int step, const struct client *client) {
    for (int device = 0; device < machine->device_count; device++) {
        if (!client->bytes[device]) continue;
        if (step == CHECKPOINT && (client->managed[device] || machine->unified))
            return NOT_SUPPORTED;
        if (step == CHECKPOINT && is_slice(device)) return OUT_OF_MEMORY;
        if (step == RESTORE && client->bytes[device] > free_bytes(device)) return OUT_OF_MEMORY;
    }
    return machine->step_error[step];
}

static int begin_step(int step, int pid, int from) {
    if (!attach() || (step == RESTORE && !self)) return NOT_INITIALIZED;
    if (machine->driver_version < VERSION(570, 0, 0)) return NOT_SUPPORTED;
    WITH_MACHINE;
    machine->step_calls[step]++;
    struct client *client = client_of(pid);
    if (!client) return NOT_INITIALIZED;
    if (step == GET_STATE) return SUCCESS;
    if (client->state != from || client->copying) return ILLEGAL_STATE;
    if (client->ruined) return OPERATING_SYSTEM;
    /* Stays set, and so loses the process, if the caller is killed in mid-copy. */
    client->copying = step == CHECKPOINT || step == RESTORE;
    return SUCCESS;
}

static bool take_time(int step, unsigned timeout_ms) {
    int64_t start = now_us();
    for (;; sleep_ms(POLL_MS)) {
        int64_t elapsed_ms = (now_us() - start) / 1000;
        if (!machine->step_held[step] && elapsed_ms >= machine->step_delay_ms[step]) return true;
        if (timeout_ms && elapsed_ms >= timeout_ms) return false;
    }
}

static int run_step(int step, int pid, int from, int to, unsigned timeout_ms) {
    int error = begin_step(step, pid, from);
    if (error) return error;
    if (!take_time(step, timeout_ms)) return NOT_READY;
    WITH_MACHINE;
    struct client *client = client_of(pid);
    if (!client) return OPERATING_SYSTEM;
    error = refusal(step, client);
    client->copying = false;
    client->ruined = error && step == RESTORE;
    if (!error) client->state = to;
    return error;
}

int cuCheckpointProcessLock(int pid, const unsigned *timeout_ms) {
    return run_step(LOCK, pid, RUNNING, LOCKED, timeout_ms ? *timeout_ms : 0);
}

#define STEP(name, step, from, to) \
    int name(int pid, void *arguments) { (void)arguments; return run_step(step, pid, from, to, 0); }
STEP(cuCheckpointProcessCheckpoint, CHECKPOINT, LOCKED, CHECKPOINTED)
STEP(cuCheckpointProcessRestore, RESTORE, CHECKPOINTED, LOCKED)
STEP(cuCheckpointProcessUnlock, UNLOCK, LOCKED, RUNNING)

int cuCheckpointProcessGetState(int pid, int *state) {
    int error = begin_step(GET_STATE, pid, RUNNING);
    if (error) return error;
    take_time(GET_STATE, 0);
    WITH_MACHINE;
    const struct client *client = client_of(pid);
    if (!client) return NOT_INITIALIZED;
    *state = client->state;
    return machine->step_error[GET_STATE];
}
