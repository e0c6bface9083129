/* Talks to the guard for a thread that waits where it stands: for room, or for its turn to grow.
 *
 * The wait is under the allocator's lock, and perhaps under the GIL. So it uses nothing of
 * Python's or PyTorch's: scheduler/kernels/allocations.py is the other end.
 */
#define _GNU_SOURCE
#include "wait_for_room.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { TICK_MS = 50, SILENCE_MS = 4000, SHUN_MS = 30000, SHORT_MS = 2000 };
enum { GO = 'g', WAIT = '.', SAY = '!', NO_DEVICE = -2 };

static struct sockaddr_un guard;
static socklen_t guard_length;
static char launch[128];
/* The PID of the kernel or script that takes turns, or 0. A forked child has another PID. */
static atomic_int kernel;
static atomic_llong silent_until, short_until;
/* What PyTorch has on each device. Below 0 if it has freed what it took before turns were on. */
static atomic_llong held[MOST_DEVICES];

long long now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

void *of_driver(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? dlsym(driver, name) : NULL;
}

/* Interrupts. Python only notes one for its main thread, which in `backward` is not the one that
 * waits. So for as long as any thread does, a handler of ours comes before Python's. */

static pthread_mutex_t handlers = PTHREAD_MUTEX_INITIALIZER;
static struct sigaction theirs;
static atomic_uint interrupts;
static int waiters;

static void on_interrupt(int number, siginfo_t *details, void *context) {
    if (theirs.sa_flags & SA_SIGINFO) theirs.sa_sigaction(number, details, context);
    else theirs.sa_handler(number);
    interrupts++;
}

/* It is also called at each tick, because ipykernel changes the handler around every cell. */
static void listen_for_interrupts(int more_waiters) {
    pthread_mutex_lock(&handlers);
    waiters += more_waiters;
    struct sigaction current;
    sigaction(SIGINT, NULL, &current);
    if (current.sa_sigaction == on_interrupt) {
        if (!waiters) sigaction(SIGINT, &theirs, NULL);
    } else if (waiters && current.sa_handler != SIG_IGN && current.sa_handler != SIG_DFL) {
        theirs = current;
        current.sa_sigaction = on_interrupt, current.sa_flags |= SA_SIGINFO;
        sigaction(SIGINT, &current, NULL);
    }
    pthread_mutex_unlock(&handlers);
}

/* The wait */

int resolve(int device) {
    int (*current)(int *) = of_driver("cuCtxGetDevice");
    if (device == CURRENT && (!current || current(&device))) return -1;
    return device >= 0 && device < MOST_DEVICES ? device : -1;
}

void note_held(int device, long long more) {
    if ((device = resolve(device)) >= 0) held[device] += more;
}

static bool send_request(int connection, const char *what, int device, size_t size, int attempt) {
    int (*uuid_of)(unsigned char *, int) = of_driver("cuDeviceGetUuid_v2");
    unsigned char uuid[16] = {0};
    bool has_device = device != NO_DEVICE;
    if (has_device && (!uuid_of || (device = resolve(device)) < 0 || uuid_of(uuid, device)))
        return false;

    struct ucred peer;
    socklen_t length = sizeof peer;
    if (connect(connection, (struct sockaddr *)&guard, guard_length)) return false;
    /* Anybody can take the name of a guard that has gone. */
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length)) return false;
    if (peer.uid != geteuid()) return false;

    char text[256];
    long long held_there = has_device ? held[device] : 0;
    int end = sprintf(text, "%s %s %zu %d %lld ", what, launch, size, attempt, held_there);
    for (int i = 0; i < 16; i++) end += sprintf(text + end, "%02x", uuid[i]);
    text[end++] = '\n';
    return send(connection, text, end, MSG_NOSIGNAL) == end;
}

/* Whether a line can go to standard error without blocking, raising SIGPIPE or landing in a file
 * that has taken its number. Python opens those with close-on-exec, which inherited ones lack. */
static bool can_print(void) {
    struct pollfd stream = {.fd = STDERR_FILENO, .events = POLLOUT};
    return fcntl(stream.fd, F_GETFD) == 0 && poll(&stream, 1, 0) == 1 && stream.revents == POLLOUT;
}

/* A line for a script's standard error comes with its length, in the same write. */
static bool print_line(int connection) {
    char line[4096];
    ssize_t length;
    if (read(connection, &length, sizeof length) != sizeof length) return false;
    if ((size_t)length > sizeof line || read(connection, line, length) != length) return false;
    if (can_print()) (void)!write(STDERR_FILENO, line, length);
    return true; /* A script with no output waits all the same. */
}

/* A grant comes with a figure, in the same write. */
static bool is_granted(int connection, unsigned interrupts_before, size_t *figure) {
    for (long long heard_at = now_ms(); interrupts == interrupts_before;) {
        set_short(true);
        char answer = 0;
        if (poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, TICK_MS) > 0) {
            if (read(connection, &answer, 1) != 1) return false;
            if (answer != WAIT && !(answer == SAY && print_line(connection)))
                return answer == GO && read(connection, figure, sizeof *figure) == sizeof *figure;
            heard_at = now_ms();
        } else if (now_ms() - heard_at > SILENCE_MS) {
            silent_until = now_ms() + SHUN_MS;
            break;
        }
        listen_for_interrupts(0);
    }
    return false;
}

/* The room stays reserved until this. A child that was forked meanwhile has the socket too. */
void end_turn(int connection) {
    shutdown(connection, SHUT_RDWR);
    close(connection);
}

/* A socket, or -1. It never keeps the number of a standard stream that the process has closed. */
static int new_socket(void) {
    int lowest = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (lowest < 0 || lowest > STDERR_FILENO) return lowest;
    int moved = fcntl(lowest, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(lowest);
    return moved;
}

int ask(const char *what, int device, size_t size, int attempt, size_t *figure) {
    if (!is_taking_turns() || now_ms() < silent_until) return -1;
    int connection = new_socket();
    if (connection < 0) return -1;
    unsigned interrupts_before = interrupts;
    listen_for_interrupts(+1);
    bool granted = send_request(connection, what, device, size, attempt) &&
                   is_granted(connection, interrupts_before, figure);
    listen_for_interrupts(-1);
    set_short(false);
    if (!granted) end_turn(connection);
    return granted ? connection : -1;
}

size_t ask_for_figure(const char *what, int device, size_t size) {
    size_t figure = 0;
    int connection = ask(what, device, size, 0, &figure);
    if (connection >= 0) end_turn(connection);
    return connection >= 0 ? figure : 0;
}

/* A connection to the guard once that much is reserved on that GPU, or else -1. A caller that has
 * a fallback gets the room of idle holders, but does not wait behind work. */
int wait_for_room(int device, size_t size, int attempt, bool has_fallback) {
    return ask(has_fallback ? "attempt" : "allocation", device, size, attempt, &(size_t){0});
}

/* Before a framework that cannot wait takes the first GPU. */
void wait_for_first_use(void) { ask_for_figure("first_use", 0, 0); }

/* What this kernel could have there if idle holders made room, or 0 if that is unknown. */
size_t share_of_gpu(int device) { return ask_for_figure("share", device, 0); }

/* Whether an allocation waits or is about to, so that asking PyTorch anything would block. */
bool is_short(void) { return now_ms() < short_until; }

void set_short(bool is_short) { short_until = is_short ? now_ms() + SHORT_MS : 0; }

/* Joining and leaving */

bool is_taking_turns(void) { return kernel == getpid(); }

void leave_guard(void) { kernel = 0; }

/* The connection by which a guard knows a process as a script, and that process. */
static int greeting, greeter;

/* `name` is the guard's abstract socket. */
void take_turns(const char *name, const char *launch_id) {
    if (greeter == getpid()) end_turn(greeting), greeter = 0; /* It has got an agent. */
    guard.sun_family = AF_UNIX;
    snprintf(guard.sun_path + 1, sizeof guard.sun_path - 1, "%s", name);
    guard_length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(guard.sun_path + 1);
    snprintf(launch, sizeof launch, "%s", launch_id);
    kernel = getpid();
}

/* As take_turns, for a process that has no agent, if that guard takes turns now. Return whether so.
 * The connection is left open, so that the guard hears when the process ends. */
bool join_guard(const char *name) {
    if (is_taking_turns()) return false;
    take_turns(name, "-");
    greeting = ask("hello", NO_DEVICE, 0, 0, &(size_t){0});
    bool has_joined = greeting >= 0;
    kernel = greeter = has_joined ? getpid() : 0;
    return has_joined;
}
