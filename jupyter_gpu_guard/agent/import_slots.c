/* Finds and rewrites the import slots of a library that is loaded. */
#define _GNU_SOURCE
#include "import_slots.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __aarch64__
enum { CALLED_THROUGH_PLT = R_AARCH64_JUMP_SLOT, CALLED_THROUGH_GOT = R_AARCH64_GLOB_DAT };
#else
enum { CALLED_THROUGH_PLT = R_X86_64_JUMP_SLOT, CALLED_THROUGH_GOT = R_X86_64_GLOB_DAT };
#endif

static pthread_mutex_t rewriting = PTHREAD_MUTEX_INITIALIZER;

static void write_slot(void **place, void *value) {
    size_t page = getpagesize();
    if (!mprotect((void *)((size_t)place & -page), page, PROT_READ | PROT_WRITE))
        __atomic_store_n(place, value, __ATOMIC_SEQ_CST);
}

void redirect(struct slot *slot, void **place, void *ours) {
    pthread_mutex_lock(&rewriting);
    if (!slot->place) {
        *slot = (struct slot){place, *place, ours};
        write_slot(place, ours);
    }
    pthread_mutex_unlock(&rewriting);
}

/* Whoever has come after us goes on calling ours, which then only passes the call on. */
void restore(struct slot *slot) {
    pthread_mutex_lock(&rewriting);
    if (slot->place && *slot->place == slot->ours) {
        write_slot(slot->place, slot->original);
        slot->place = NULL;
    }
    pthread_mutex_unlock(&rewriting);
}

/* Go through one table of relocations. `tags` are the library's dynamic ones. */
static void visit_table(size_t base, const size_t *tags, int table, int size, slot_visitor *visit) {
    ElfW(Rela) *slots = (void *)tags[table];
    for (size_t i = 0; i < tags[size] / sizeof *slots; i++) {
        int type = ELF64_R_TYPE(slots[i].r_info);
        if (type != CALLED_THROUGH_PLT && type != CALLED_THROUGH_GOT) continue;
        ElfW(Sym) *symbol = (ElfW(Sym) *)tags[DT_SYMTAB] + ELF64_R_SYM(slots[i].r_info);
        visit((char *)tags[DT_STRTAB] + symbol->st_name, (void **)(base + slots[i].r_offset));
    }
}

bool visit_imports(void *library, slot_visitor *visit) {
    struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map)) return false;
    size_t tags[DT_NUM] = {0};
    for (ElfW(Dyn) *entry = map->l_ld; entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    /* Only glibc has turned these offsets into addresses. */
    if (tags[DT_SYMTAB] < map->l_addr) return false;
    if (tags[DT_PLTREL] == DT_RELA) visit_table(map->l_addr, tags, DT_JMPREL, DT_PLTRELSZ, visit);
    /* A build with -fno-plt, as conda-forge's, has its slots among the other relocations. */
    visit_table(map->l_addr, tags, DT_RELA, DT_RELASZ, visit);
    return true;
}
