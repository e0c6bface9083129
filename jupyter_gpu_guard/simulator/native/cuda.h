/* What the parts of the simulated CUDA driver share. */
#include "machine.h"

enum {
    SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, OPERATING_SYSTEM = 304,
    ILLEGAL_STATE = 401, NOT_READY = 600, NOT_SUPPORTED = 801, DRIVER_MISMATCH = 803,
};
#define POLL_MS 10
/* The unit in which the driver hands out addresses and physical memory. */
#define GRANULE (2 << 20)

/* `error` is that of a kernel that has failed. Every later call in the context returns it. */
struct context { int device, users, error; bool has_launched; };

#pragma GCC visibility push(hidden)
extern struct client *self;
extern __thread struct context *current;

intptr_t lock_when_running(void);

/* These are called with the machine locked. */
bool has_room(int device, uint64_t size);
void queue_work(int milliseconds);
void unmap_device(int device);
#pragma GCC visibility pop

int cuCtxSynchronize(void), cuDevicePrimaryCtxRetain(struct context **, int);

/* CUDA is unusable in a forked child, and blocks in a process that is locked or parked. */
#define CALL \
    if (!self || self->pid != process_id()) return NOT_INITIALIZED; \
    intptr_t machine_lock __attribute__((cleanup(unlock_shared))) = lock_when_running()
#define CALL_IN_CONTEXT \
    CALL; \
    if (!current || !current->users) return INVALID_CONTEXT; \
    if (current->error) return current->error
