/* Preloaded into a process, this makes its Nth file operation fail: SQLite's as well as Python's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/types.h>

enum mode { ONCE, FOR_GOOD, DIE };
void _exit(int);

static long left;
static enum mode mode;
int has_failed;

void arm(long nth, enum mode chosen) { left = nth, mode = chosen; }

static int fails(void) {
    if (left > 0 && --left == 0) {
        if (mode == DIE) _exit(9);
        has_failed = 1, errno = EIO;
        return 1;
    }
    if (has_failed && mode == FOR_GOOD) errno = ENOSPC;
    return has_failed && mode == FOR_GOOD;
}

/* None of these takes more than four arguments, and each fits a register. */
#define FAILING(type, name)                                                 \
    type name(long a, long b, long c, long d) {                             \
        type (*real)(long, long, long, long) = dlsym(RTLD_NEXT, #name);     \
        return fails() ? -1 : real(a, b, c, d);                             \
    }

FAILING(int, open) FAILING(int, open64) FAILING(int, mkdir) FAILING(int, chmod)
FAILING(int, rename) FAILING(int, unlink)
FAILING(int, fsync) FAILING(int, fdatasync) FAILING(int, ftruncate) FAILING(int, ftruncate64)
FAILING(ssize_t, read) FAILING(ssize_t, pread) FAILING(ssize_t, pread64)
FAILING(ssize_t, write) FAILING(ssize_t, pwrite) FAILING(ssize_t, pwrite64) FAILING(ssize_t, sendfile64)
