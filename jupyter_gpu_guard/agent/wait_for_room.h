/* What the allocator's hooks use of wait_for_room.c. */
#include <stdbool.h>
#include <stddef.h>

enum { CURRENT = -1, MOST_DEVICES = 64 };

int wait_for_room(int device, size_t size, int attempt, bool has_fallback);
void end_turn(int connection);

/* These names stay inside the library, so that they cannot clash with the user's libraries'. */
#pragma GCC visibility push(hidden)

long long now_ms(void);
/* A function of the CUDA driver, or NULL if that is not loaded. */
void *of_driver(const char *name);
/* The ordinal of a device, which may be CURRENT, or -1 if it is unknown. */
int resolve(int device);

/* A connection to the guard once it has granted the request, or else -1. */
int ask(const char *what, int device, size_t size, int attempt, size_t *figure);
/* The figure that the guard answers with, or 0. */
size_t ask_for_figure(const char *what, int device, size_t size);

/* Count what PyTorch takes or gives back. A loop that does both at each step does not grow. */
void note_held(int device, long long more);
/* Say whether an allocation waits or is about to. That lapses unless it is said again. */
void set_short(bool is_short);
bool is_taking_turns(void);
void leave_guard(void);

#pragma GCC visibility pop
