/* The simulated machine: one file, mapped by every process that loads either library.
 * layout.py describes the same structures to Python. */
#include "system.h"

#define LAYOUT_VERSION 4
#define MAX_DEVICES 32
#define MAX_CLIENTS 256
#define MAX_ENTRIES 4096
#define VERSION(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))

enum { RUNNING, LOCKED, CHECKPOINTED };
enum { LOCK, CHECKPOINT, RESTORE, UNLOCK, GET_STATE, STEPS };
enum { COMPUTE_LIST = 1, GRAPHICS_LIST = 2, MPS_LIST = 4 };

/* A card, or a MIG slice of one. Cards come first. */
struct device {
    char uuid[48], name[64];
    int64_t total, reserved;
    int32_t card, minor, sliced, exclusive, error, speed;
};

/* A process that has called cuInit. */
struct client {
    int64_t bytes[MAX_DEVICES], managed[MAX_DEVICES];
    int64_t works_until[MAX_DEVICES]; /* In the future while work is queued. */
    int32_t in_use, pid, thread, state, copying, ruined;
};

/* Memory that Python put on a GPU, with the id under which NVML lists it. */
struct entry {
    int64_t bytes;
    int32_t id, device, lists, working;
};

struct machine {
    int32_t layout_version, driver_version, unified, wddm, first_host_pid;
    int32_t error, delay_ms, hangs, crashes, torn_readings, cuda_hangs, lacks_lists;
    int32_t launch_ms, launch_error, spoils_from_bytes;
    int32_t step_error[STEPS], step_delay_ms[STEPS], step_held[STEPS], step_calls[STEPS];
    int32_t device_count, client_count, entry_count;
    int64_t nvml_calls;
    struct device devices[MAX_DEVICES];
    struct client clients[MAX_CLIENTS];
    struct entry entries[MAX_ENTRIES];
};

#pragma GCC visibility push(hidden)
extern struct machine *machine;

bool attach(void);
intptr_t lock_machine(void);
struct client *claim_client(void);
int creator_of(const struct client *client);
int64_t used_bytes(int device);
int64_t free_bytes(int device);
int cuda_version(void);
#pragma GCC visibility pop

/* Holds the machine until the enclosing block ends. */
#define WITH_MACHINE intptr_t machine_lock __attribute__((cleanup(unlock_shared))) = lock_machine()
