/* An import slot is where a library keeps the address of a function that another one has. */
#include <stdbool.h>

struct slot { void **place, *original, *ours; };
typedef void slot_visitor(const char *name, void **place);

#pragma GCC visibility push(hidden)

/* Call `visit` for each import slot of a loaded library. Return whether they could be found. */
bool visit_imports(void *library, slot_visitor *visit);
/* Have calls through that place come to `ours`, unless the slot is in use already. */
void redirect(struct slot *slot, void **place, void *ours);
void restore(struct slot *slot);

#pragma GCC visibility pop
