/* The part of NVML that monitors read, with each driver release's quirks. */
#include "machine.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
    NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, FUNCTION_NOT_FOUND = 13,
};
#define BUSY_PERCENT 90
#define SAMPLE_PERIOD_US 1000000

typedef const struct device *handle;
struct memory { uint64_t total, free, used; };
struct memory_v2 { uint32_t version; uint64_t total, reserved, free, used; };
struct process { uint32_t pid; uint64_t bytes; uint32_t gpu_instance, compute_instance; };
struct sample { uint32_t pid; uint64_t time; uint32_t sm, memory, encoder, decoder; };
struct pci { char legacy_id[16]; uint32_t domain, bus, device, id, subsystem; char bus_id[32]; };

static int users, device_files[MAX_DEVICES];
static bool in_container;

/* Every call passes through here, and so through the faults. */
static int begin_call(handle gpu) {
    __atomic_add_fetch(&machine->nvml_calls, 1, __ATOMIC_RELAXED);
    if (machine->crashes) raise(SIGSEGV);
    if (machine->hangs) for (;;) sleep_ms(1000);
    sleep_ms(machine->delay_ms);
    return machine->error ? machine->error : gpu ? machine->devices[gpu->card].error : SUCCESS;
}

#define CALL(gpu) \
    int error = users ? begin_call(gpu) : UNINITIALIZED; \
    if (error) return error

static int number(handle gpu) { return gpu - machine->devices; }
static bool is_slice(handle gpu) { return gpu->card != number(gpu); }
static bool before(int version) { return machine->driver_version < version; }

static int card_count(void) {
    int count = 0;
    while (count < machine->device_count && !is_slice(&machine->devices[count])) count++;
    return count;
}

static int copy_text(char *target, unsigned size, const char *text) {
    return (unsigned)snprintf(target, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    int error = attach() ? begin_call(NULL) : DRIVER_NOT_LOADED;
    if (error || users++) return error;
    in_container = is_in_container();
    for (int card = 0; card < card_count(); card++)
        device_files[card] = open_device_file(machine->devices[card].minor);
    return SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    if (--users == 0)
        for (int card = 0; card < card_count(); card++) close_device_file(device_files[card]);
    return SUCCESS;
}

const char *nvmlErrorString(int error) { return error ? "Simulated error" : "Success"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    CALL(NULL);
    int version = machine->driver_version;
    snprintf(text, size, "%d.%02d.%02d", version / 1000000, version / 1000 % 1000, version % 1000);
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *gpu) {
    CALL(NULL);
    if (index >= (unsigned)card_count()) return INVALID_ARGUMENT;
    *gpu = &machine->devices[index];
    return (*gpu)->error;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, handle *gpu) {
    unsigned bus = 0;
    sscanf(id, "%*x:%x", &bus);
    return nvmlDeviceGetHandleByIndex_v2(bus - 1, gpu);
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle gpu, unsigned index, handle *slice) {
    CALL(gpu);
    for (int i = card_count(); i < machine->device_count; i++) {
        *slice = &machine->devices[i];
        if ((*slice)->card == number(gpu) && index-- == 0) return SUCCESS;
    }
    return NOT_FOUND;
}

#define GETTER(name, value) \
    int name(handle gpu, unsigned *out) { CALL(gpu); *out = (value); return SUCCESS; }
GETTER(nvmlDeviceGetIndex, gpu->card)
GETTER(nvmlDeviceGetMinorNumber, gpu->minor)
GETTER(nvmlDeviceGetComputeMode, gpu->exclusive ? 3 : 0)
GETTER(nvmlDeviceGetMaxMigDeviceCount, gpu->sliced ? 7 : 0)
GETTER(nvmlDeviceIsMigDeviceHandle, is_slice(gpu))
GETTER(nvmlDeviceGetGpuInstanceId, number(gpu))
GETTER(nvmlDeviceGetComputeInstanceId, 0)
GETTER(nvmlDeviceGetPersistenceMode, 1)

/* Only other monitors read these. They answer, so that no benchmark times error handling. */
#define GETTER_OF(name, value) \
    int name(handle gpu, int what, unsigned *out) { \
        CALL(gpu); (void)what; *out = (value); return SUCCESS; \
    }
GETTER(nvmlDeviceGetDisplayActive, 0)
GETTER(nvmlDeviceGetDisplayMode, 0)
GETTER(nvmlDeviceGetPerformanceState, 2)
GETTER(nvmlDeviceGetFanSpeed, 30)
GETTER(nvmlDeviceGetPowerUsage, 60000)
GETTER(nvmlDeviceGetPowerManagementLimit, 250000)
GETTER(nvmlDeviceGetEnforcedPowerLimit, 250000)
GETTER(nvmlDeviceGetEncoderUtilization, 0)
GETTER(nvmlDeviceGetDecoderUtilization, 0)
GETTER_OF(nvmlDeviceGetTemperature, 40)
GETTER_OF(nvmlDeviceGetClockInfo, 1500)
GETTER_OF(nvmlDeviceGetMaxClockInfo, 1800)
GETTER_OF(nvmlDeviceGetPcieThroughput, 0)
int nvmlDeviceGetTotalEccErrors(handle gpu) { CALL(gpu); return NOT_SUPPORTED; }
int nvmlDeviceGetBAR1MemoryInfo(handle gpu) { CALL(gpu); return NOT_SUPPORTED; }

int nvmlSystemGetCudaDriverVersion(int *out) { CALL(NULL); *out = cuda_version(); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) { CALL(NULL); *out = card_count(); return SUCCESS; }
int nvmlDeviceGetName(handle gpu, char *out, unsigned size) {
    CALL(gpu);
    return copy_text(out, size, gpu->name);
}
int nvmlDeviceGetUUID(handle gpu, char *out, unsigned size) {
    CALL(gpu);
    return copy_text(out, size, gpu->uuid);
}

int nvmlDeviceGetPciInfo_v3(handle gpu, struct pci *out) {
    CALL(gpu);
    *out = (struct pci){.bus = gpu->card + 1};
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", out->bus);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(handle gpu, int *major, int *minor) {
    CALL(gpu);
    *major = 8, *minor = 6;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(handle gpu, unsigned *current, unsigned *pending) {
    CALL(gpu);
    *current = *pending = gpu->sliced;
    return gpu->sliced ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetDriverModel_v2(handle gpu, unsigned *current, unsigned *pending) {
    CALL(gpu);
    *current = *pending = 0;
    return machine->wddm ? SUCCESS : NOT_SUPPORTED;
}

static int read_memory(handle gpu, struct memory_v2 *out) {
    if (machine->unified) return NOT_SUPPORTED;
    if (gpu->sliced) return NO_PERMISSION;
    WITH_MACHINE;
    out->total = gpu->total, out->reserved = gpu->reserved, out->free = free_bytes(number(gpu));
    if (machine->torn_readings > 0) { /* As if read just before everything was allocated. */
        machine->torn_readings--;
        out->free = out->total - out->reserved;
    }
    out->used = out->total - out->reserved - out->free;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(handle gpu, struct memory_v2 *out) {
    CALL(gpu);
    return before(VERSION(510, 39, 0)) ? FUNCTION_NOT_FOUND : read_memory(gpu, out);
}

int nvmlDeviceGetMemoryInfo(handle gpu, struct memory *out) {
    CALL(gpu);
    struct memory_v2 memory = {0};
    error = read_memory(gpu, &memory);
    *out = (struct memory){memory.total, memory.free, memory.used + memory.reserved};
    return error;
}

/* The id under which this driver shows a client to the caller, or 0 if it does not. */
static int listed_id(const struct client *client, handle gpu, bool host_pids) {
    if (!client->bytes[number(gpu)] || client->state == CHECKPOINTED) return 0;
    int pid = creator_of(client);
    if (pid < 0) return 0;
    if (in_container && host_pids) return machine->first_host_pid + (client - machine->clients);
    bool threads = !before(VERSION(535, 113, 1)) && before(VERSION(570, 148, 8));
    return threads && pid == client->pid ? client->thread : pid;
}

static void put_process(char *list, unsigned position, int id, uint64_t bytes) {
    bool padded = !before(VERSION(535, 43, 0)) && before(VERSION(535, 86, 0));
    if (in_container && !before(VERSION(535, 113, 1)) && before(VERSION(565, 57, 1))) bytes = 0;
    struct process process = {id, machine->wddm ? UINT64_MAX : bytes, UINT32_MAX, UINT32_MAX};
    memcpy(list + position * (sizeof process + (padded ? 8 : 0)), &process, sizeof process);
}

static int list_processes(handle gpu, unsigned *count, char *list, int kind, int first_driver) {
    CALL(gpu);
    if (before(first_driver)) return FUNCTION_NOT_FOUND;
    if (machine->lacks_lists) return NOT_SUPPORTED;
    if (gpu->sliced) return NO_PERMISSION;
    WITH_MACHINE;
    unsigned room = *count;
    *count = 0;
    for (int slot = 0; kind == COMPUTE_LIST && slot < machine->client_count; slot++) {
        const struct client *client = &machine->clients[slot];
        int id = listed_id(client, gpu, before(VERSION(535, 113, 1)));
        if (id && ++*count <= room) put_process(list, *count - 1, id, client->bytes[number(gpu)]);
    }
    for (int i = 0; i < machine->entry_count; i++) {
        const struct entry *entry = &machine->entries[i];
        if (entry->device == number(gpu) && entry->lists & kind && ++*count <= room)
            put_process(list, *count - 1, entry->id, entry->bytes);
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#define LIST(name, kind) \
    int name##_v2(handle gpu, unsigned *count, char *list) { \
        return list_processes(gpu, count, list, kind, 0); \
    } \
    int name##_v3(handle gpu, unsigned *count, char *list) { \
        return list_processes(gpu, count, list, kind, VERSION(510, 39, 1)); \
    }
LIST(nvmlDeviceGetComputeRunningProcesses, COMPUTE_LIST)
LIST(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS_LIST)
LIST(nvmlDeviceGetMPSComputeRunningProcesses, MPS_LIST)

/* PyTorch words its out-of-memory error from this first version, whose entries are shorter. */
int nvmlDeviceGetComputeRunningProcesses(handle gpu, unsigned *count, char *list) {
    struct process listed[MAX_CLIENTS];
    if (*count > MAX_CLIENTS / 2) *count = MAX_CLIENTS / 2; /* Some drivers pad the entries. */
    int error = list_processes(gpu, count, (char *)listed, COMPUTE_LIST, 0);
    for (unsigned i = 0; !error && i < *count; i++) memcpy(list + 16 * i, &listed[i], 16);
    return error;
}

/* It also refuses to word that error unless it finds these. */
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return NOT_SUPPORTED; }

/* Monitors look for this name to rule out the padded process entries of early 535 drivers. */
int nvmlDeviceGetRunningProcessDetailList(void) { return NOT_SUPPORTED; }

static unsigned collect_samples(handle gpu, int64_t since, struct sample *samples, unsigned room) {
    WITH_MACHINE;
    unsigned count = 0;
    for (int slot = 0; slot < machine->client_count; slot++) {
        const struct client *client = &machine->clients[slot];
        int64_t until = client->works_until[number(gpu)], now = now_us();
        int64_t time = until < now ? until : now;
        int id = time > since ? listed_id(client, gpu, before(VERSION(570, 0, 0))) : 0;
        if (id && ++count <= room)
            samples[count - 1] = (struct sample){.pid = id, .time = time, .sm = BUSY_PERCENT};
    }
    for (int i = 0; i < machine->entry_count; i++) {
        const struct entry *entry = &machine->entries[i];
        if (entry->device == number(gpu) && entry->working && ++count <= room)
            samples[count - 1] = (struct sample){entry->id, now_us(), .sm = BUSY_PERCENT};
    }
    return count;
}

int nvmlDeviceGetProcessUtilization(handle gpu, struct sample *out, unsigned *count,
                                    int64_t since) {
    CALL(gpu);
    if (gpu->sliced || is_slice(gpu) || machine->wddm) return NOT_SUPPORTED;
    unsigned room = out ? *count : 0;
    *count = collect_samples(gpu, since, out, room);
    return *count > room ? INSUFFICIENT_SIZE : *count ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetUtilizationRates(handle gpu, unsigned rates[2]) {
    CALL(gpu);
    if (gpu->sliced || is_slice(gpu)) return NOT_SUPPORTED;
    bool busy = collect_samples(gpu, now_us() - SAMPLE_PERIOD_US, NULL, 0);
    rates[0] = rates[1] = busy ? BUSY_PERCENT : 0;
    return SUCCESS;
}
