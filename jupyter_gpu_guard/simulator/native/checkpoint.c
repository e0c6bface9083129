/* The CUDA driver's checkpoint calls, which park another process and resume it. */
#include "cuda.h"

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
        if (step == CHECKPOINT && machine->devices[device].card != device) /* A MIG slice. */
            return OUT_OF_MEMORY;
        if (step == RESTORE && !has_room(device, client->bytes[device])) return OUT_OF_MEMORY;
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
