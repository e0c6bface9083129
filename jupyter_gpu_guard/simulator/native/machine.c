/* What both libraries share: the machine, its clients, and the sums of their memory. */
#include "machine.h"

struct machine *machine;

bool attach(void) {
    if (machine) return true;
    const char *directory = environment_variable("GPU_GUARD_SIMULATOR");
    struct machine *mapped = directory ? map_machine(directory, sizeof *mapped) : NULL;
    if (mapped && mapped->layout_version == LAYOUT_VERSION) machine = mapped;
    return machine;
}

int creator_of(const struct client *client) { return slot_owner(client - machine->clients); }

struct client *claim_client(void) {
    int slot = 0;
    while (slot < MAX_CLIENTS && machine->clients[slot].in_use) slot++;
    if (slot == MAX_CLIENTS) return NULL;
    hold_slot(slot);
    struct client *client = &machine->clients[slot];
    *client = (struct client){.in_use = true, .pid = process_id(), .thread = thread_id()};
    if (slot == machine->client_count) machine->client_count++;
    return client;
}

/* Lock the machine, and take back the memory of the clients that have died. */
intptr_t lock_machine(void) {
    intptr_t lock = lock_shared();
    for (int slot = 0; slot < machine->client_count; slot++) {
        struct client *client = &machine->clients[slot];
        if (client->in_use && !slot_is_held(slot)) *client = (struct client){0};
    }
    return lock;
}

int64_t used_bytes(int device) {
    int64_t used = 0;
    for (int slot = 0; slot < machine->client_count; slot++) {
        const struct client *client = &machine->clients[slot];
        if (client->state != CHECKPOINTED) used += client->bytes[device] + client->managed[device];
    }
    for (int i = 0; i < machine->entry_count; i++)
        if (machine->entries[i].device == device) used += machine->entries[i].bytes;
    return used;
}

int64_t free_bytes(int device) {
    const struct device *gpu = &machine->devices[device];
    int64_t room = gpu->total - gpu->reserved - used_bytes(device);
    return room > 0 ? room : 0;
}

int cuda_version(void) {
    static const int first_driver[][2] = {{580, 13000}, {570, 12080}, {550, 12040}, {535, 12020}};
    for (size_t i = 0; i < sizeof first_driver / sizeof *first_driver; i++)
        if (machine->driver_version >= VERSION(first_driver[i][0], 0, 0)) return first_driver[i][1];
    return 11040;
}
