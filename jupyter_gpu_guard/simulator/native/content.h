/* The bytes of one allocation. A page that repeats one byte takes no RAM, so gigabytes can be
 * poisoned or zeroed for nothing. */
#include "system.h"

struct content {
    size_t size;
    unsigned char *bytes;
    /* For each page: the byte that it repeats, or that it is in `bytes`. */
    uint16_t *pages;
};

#pragma GCC visibility push(hidden)
/* Make content that is poisoned, since a GPU's fresh memory holds whatever was there before. */
bool create_content(struct content *content, size_t size);
void destroy_content(struct content *content);

void read_content(const struct content *content, size_t offset, unsigned char *to, size_t size);
void write_content(struct content *content, size_t offset, const unsigned char *from, size_t size);
void fill_content(struct content *content, size_t offset, unsigned char byte, size_t size);
#pragma GCC visibility pop
