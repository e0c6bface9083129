/* Makes PyTorch's allocator wait for room, and for older jobs to finish growing.
 *
 * PyTorch has no hook that can retry, so this rewrites some import slots of its libc10_cuda.so.
 * After a first failure it empties its own cache and asks again, so only the second failure waits.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdatomic.h>
#include <string.h>

#include "import_slots.h"
#include "wait_for_room.h"

enum { OUT_OF_MEMORY = 2, DRIVER_TABLE_WORDS = 16, GROWTH_MS = 250 };
enum { SMALL_PAGE_BYTES = 2 << 20, SHARED_SEGMENT_BYTES = 20 << 20 };

static struct slot malloc_slot, rounding_slot, table_slot, page_slot, device_slot, log_slot;
static struct slot free_slot, unmap_slot;
static int (*clear_error)(void), (*get_device)(int *);

static struct device {
    atomic_bool has_context;
    /* Until then it may grow without asking again, as long as it leaves that much free. */
    atomic_llong may_grow_until;
    atomic_size_t reserved_for_others;
} devices[MOST_DEVICES];

static __thread struct { size_t size, created; bool has_failed, has_given_up; } request;
/* PyTorch is about to warn of a first failure. */
static __thread bool is_warning_due;

static void note_outcome(int error) {
    bool had_failed = request.has_failed;
    request.has_failed = error == OUT_OF_MEMORY && !had_failed, request.has_given_up = false;
    is_warning_due = request.has_failed;
    if (request.has_failed || had_failed) set_short(request.has_failed);
}

/* c10::SourceLocation. */
struct source_location { const char *function, *file; unsigned line; };

/* c10::MessageLogger's constructor. A first failure is routine while turns are taken, so its
 * warning is logged as information. A second failure is real, and keeps its warning. */
static void begin_message(void *logger, struct source_location where, int severity, bool is_fatal) {
    enum { INFO, WARNING };
    void (*original)(void *, struct source_location, int, bool) = log_slot.original;
    bool is_routine = is_warning_due && request.has_failed && is_taking_turns();
    is_warning_due = false;
    original(logger, where, is_routine && severity == WARNING ? INFO : severity, is_fatal);
}

bool caller_has_fallback(void); /* In fallbacks.c. */

/* Whether the caller could make do with less. Below one shared segment there is hardly less to ask
 * for, and a convolution that finds no workspace at all fails. */
static bool can_fall_back(size_t size) {
    return size > SHARED_SEGMENT_BYTES && caller_has_fallback();
}

/* Before a first context, which is not made by an allocation that could be tried again. */
static int wait_for_context(int device) {
    if (device < 0 || device >= MOST_DEVICES || devices[device].has_context) return -1;
    int (*state_of)(int, unsigned *, int *) = of_driver("cuDevicePrimaryCtxGetState"), is_active;
    if (!state_of || state_of(device, &(unsigned){0}, &is_active)) return -1;
    devices[device].has_context = is_active;
    return is_active ? -1 : ask("context", device, 0, 0, &(size_t){0});
}

static int set_device(int device) {
    int connection = wait_for_context(device), error = ((int (*)(int))device_slot.original)(device);
    if (connection >= 0) end_turn(connection);
    return error;
}

/* A first cudaMalloc would make the context itself, after its room had been given back, and too
 * late to ask for a turn to grow. Freeing nothing makes it now. */
static void make_first_context(void) {
    static atomic_bool has_begun;
    int (*free_memory)(void *) = free_slot.original, device;
    if (has_begun || !is_taking_turns() || !get_device || get_device(&device)) return;
    int connection = wait_for_context(device);
    if (free_memory && resolve(CURRENT) < 0 && free_memory(NULL)) clear_error();
    if (connection >= 0) end_turn(connection);
    has_begun = true;
}

/* Each request begins here, and only here shows its size if it is then made of pages. */
static size_t divisions_for(size_t size) {
    make_first_context();
    request.size = size, request.created = 0, request.has_failed = request.has_given_up = false;
    return ((size_t(*)(size_t))rounding_slot.original)(size);
}

static bool has_room(size_t size) {
    int (*figures)(size_t *, size_t *) = of_driver("cuMemGetInfo_v2");
    size_t room, total;
    return !figures || figures(&room, &total) || room >= size;
}

/* Wait until this job may grow, and then for room that is there but reserved for others. Return the
 * connection that keeps that room, or -1. Only a caller that has a fallback can be refused, so
 * nothing fails that would fit. */
static int wait_to_take(int device, size_t size, bool *is_refused) {
    if (!is_taking_turns() || (device = resolve(device)) < 0) return -1;
    struct device *there = &devices[device];
    if (now_ms() >= there->may_grow_until) {
        there->reserved_for_others = ask_for_figure("growth", device, size);
        there->may_grow_until = now_ms() + GROWTH_MS;
    }
    size_t reserved = there->reserved_for_others;
    if (!reserved || has_room(size + reserved) || !has_room(size)) return -1;
    bool has_fallback = can_fall_back(size);
    int connection = wait_for_room(device, size, 0, has_fallback);
    *is_refused = connection < 0 && has_fallback;
    return connection;
}

static int allocate(void **pointer, size_t size) {
    int (*original)(void **, size_t) = malloc_slot.original;
    make_first_context(); /* A request of a few bytes is not rounded by divisions_for. */
    bool is_refused = false;
    int connection = wait_to_take(CURRENT, size, &is_refused);
    int error = is_refused ? OUT_OF_MEMORY : original(pointer, size);
    if (connection >= 0) end_turn(connection);
    for (int attempt = 0; error == OUT_OF_MEMORY && request.has_failed && !is_refused; attempt++) {
        if ((connection = wait_for_room(CURRENT, size, attempt, can_fall_back(size))) < 0) break;
        clear_error();
        error = original(pointer, size);
        end_turn(connection);
    }
    if (!error) note_held(CURRENT, size);
    note_outcome(error);
    return error;
}

static int give_back(void *pointer) {
    int (*range_of)(void **, size_t *, void *) = of_driver("cuMemGetAddressRange_v2");
    size_t size;
    if (is_taking_turns() && range_of && !range_of(NULL, &size, pointer))
        note_held(CURRENT, -(long long)size);
    return ((int (*)(void *))free_slot.original)(pointer);
}

static int unmap_pages(void *start, size_t size) {
    if (is_taking_turns()) note_held(CURRENT, -(long long)size);
    return ((int (*)(void *, size_t))unmap_slot.original)(start, size);
}

/* The start of CUmemAllocationProp. */
struct page_kind { int unread[3], device; };

/* With expandable segments. It waits before the first page, so as to hold none meanwhile. */
static int create_page(void *handle, size_t size, struct page_kind *kind, long long flags) {
    int (*original)(void *, size_t, struct page_kind *, long long) = page_slot.original;
    bool is_known = size > SMALL_PAGE_BYTES && request.size > request.created;
    size_t left = is_known ? (request.size - request.created + size - 1) / size * size : size;
    bool is_first = !request.created && !request.has_given_up;
    bool is_refused = false;
    int connection = is_first ? wait_to_take(kind->device, left, &is_refused) : -1;
    bool must_wait = request.has_failed && !request.created && !has_room(left);
    int error = is_refused || must_wait ? OUT_OF_MEMORY : original(handle, size, kind, flags);
    if (connection >= 0) end_turn(connection);
    for (int attempt = 0; error == OUT_OF_MEMORY && request.has_failed && !is_refused; attempt++) {
        /* After an interrupt it goes on with the pages that fit, and must not wait for the rest. */
        connection = -1;
        if (!request.has_given_up)
            connection = wait_for_room(kind->device, left, attempt, can_fall_back(left));
        error = original(handle, size, kind, flags);
        if ((request.has_given_up = connection < 0)) break;
        end_turn(connection);
    }
    if (!error) note_held(kind->device, size);
    request.created = error ? 0 : request.created + size;
    if (error || size >= left) note_outcome(error);
    return error;
}

static void redirect_in_table(void **table, const char *name, struct slot *slot, void *ours) {
    int (*look_up)(const char *, void **, int, long long, int *) = of_driver("cuGetProcAddress_v2");
    void *exported = of_driver(name), *looked_up = NULL;
    if (look_up) look_up(name, &looked_up, 12000, 0, NULL);
    for (int i = 0; i < DRIVER_TABLE_WORDS && !slot->place; i++)
        if (table[i] && (table[i] == exported || table[i] == looked_up))
            redirect(slot, &table[i], ours);
}

/* PyTorch fills a table of the driver's functions when it first needs one. */
static void **driver_table(void) {
    void **table = ((void **(*)(void))table_slot.original)();
    if (page_slot.place || !is_taking_turns()) return table;
    redirect_in_table(table, "cuMemCreate", &page_slot, create_page);
    redirect_in_table(table, "cuMemUnmap", &unmap_slot, unmap_pages);
    return table;
}

static void redirect_if_hooked(const char *name, void **place) {
    if (!strcmp(name, "cudaMalloc"))
        redirect(&malloc_slot, place, allocate);
    else if (!strcmp(name, "cudaFree"))
        redirect(&free_slot, place, give_back);
    else if (!strcmp(name, "cudaSetDevice"))
        redirect(&device_slot, place, set_device);
    else if (!fnmatch("_ZN3c10*AllocatorConfig24roundup_power2_divisionsEm", name, 0))
        redirect(&rounding_slot, place, divisions_for);
    else if (!strcmp(name, "_ZN3c104cuda9DriverAPI3getEv"))
        redirect(&table_slot, place, driver_table);
    else if (!strcmp(name, "_ZN3c1013MessageLoggerC1ENS_14SourceLocationEib"))
        redirect(&log_slot, place, begin_message);
}

/* Whether PyTorch's allocations will wait. It has to be loaded already. */
bool attach(void) {
    void *library = dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    if (!library || !(clear_error = dlsym(library, "cudaGetLastError"))) return false;
    get_device = dlsym(library, "cudaGetDevice");
    return visit_imports(library, redirect_if_hooked) && malloc_slot.place;
}

void stop_taking_turns(void) {
    leave_guard();
    restore(&malloc_slot), restore(&rounding_slot), restore(&table_slot), restore(&page_slot);
    restore(&device_slot), restore(&log_slot), restore(&free_slot), restore(&unmap_slot);
}
