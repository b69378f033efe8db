/* Preloaded into the ranks and every program that they start. It logs the files that native code opens and the
 * variables that it asks for, and changes nothing else. interposer.py builds it and reads the log.
 *
 * A record is five fields, each ended by a zero byte: kind, program, caller's address, path or name, file state.
 * Nothing here allocates or locks, because allocators and signal handlers call these functions too. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CALLER ((uintptr_t)__builtin_return_address(0))
#define SLOTS 8192

static char log_path[64];                /* empty until tracing starts */
static pid_t rank;                       /* 0 in a program that a rank started */
static uintptr_t python_from, python_to; /* the interpreter reports its own opens, with who asked */
static int build_tool;
static int asks_in_earnest;              /* a started program that acts on a file's absence, as a compiler or a shell */
static uint64_t logged[SLOTS];
static int (*next_openat)(int, const char *, int, ...);

static int raw_open(const char *path, int flags) { return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, 0); }

static int starts(const char *text, const char *prefix) { return !strncmp(text, prefix, strlen(prefix)); }

static uint64_t mix(uint64_t hash, const char *bytes, size_t size) {
    while (size--) hash = (hash ^ (unsigned char)*bytes++) * 0x100000001b3;
    return hash | 1;
}

/* Some callers ask at every kernel launch. A collision only makes a record appear twice. */
static int repeated(uint64_t hash) {
    return __atomic_exchange_n(&logged[(hash >> 20) % SLOTS], hash, __ATOMIC_RELAXED) == hash;
}

/* The log is opened each time, since a program may close descriptors that it does not know. */
static void append(char kind, uintptr_t caller, const char *folder, const char *name, const struct stat *state) {
    char record[PATH_MAX + 256];
    int size = snprintf(record, sizeof record, "%c%c%.40s%c%lx%c%s%s%s%c%lld %lld%09ld%c", kind, 0,
                        rank == getpid() ? "" : program_invocation_short_name, 0, (unsigned long)caller, 0, folder,
                        *folder ? "//" : "", name, 0, state ? (long long)state->st_size : 0,
                        state ? (long long)state->st_ctim.tv_sec : 0, state ? (long)state->st_ctim.tv_nsec : 0, 0);
    if (size <= 0 || size >= (int)sizeof record || repeated(mix(0xcbf29ce484222325, record, size))) return;
    int log = raw_open(log_path, O_WRONLY | O_APPEND);
    if (log < 0) return;
    syscall(SYS_write, log, record, size);
    syscall(SYS_close, log);
}

static __attribute__((noinline)) void log_file(char kind, uintptr_t caller, int at, const char *path) {
    char folder[PATH_MAX] = "", link[40];
    struct stat state;
    if (kind != 'm' && (fstatat(at, path, &state, 0) || !S_ISREG(state.st_mode))) return;
    if (*path != '/') {
        snprintf(link, sizeof link, "/proc/self/fd/%d", at);
        if (at == AT_FDCWD ? !getcwd(folder, sizeof folder) : readlink(link, folder, sizeof folder - 1) < 0) return;
    }
    append(kind, kind == 'm' ? caller : 0, folder, path, kind == 'w' || kind == 'm' ? NULL : &state);
}

static int from_python(uintptr_t caller) { return caller >= python_from && caller < python_to; }

static void note_file(char kind, uintptr_t caller, int at, const char *path) {
    if (!*log_path || starts(path, "/proc/") || starts(path, "/sys/")) return;
    int saved = errno;
    if (!from_python(caller) || rank != getpid()) log_file(kind, caller, at, path);
    errno = saved;
}

/* A compiler misses each header in every folder but one, and most of those are the system's or a library's. */
static void note_missing(uintptr_t caller, int at, const char *path) {
    if (errno != ENOENT) return;
    if (rank == getpid()) note_file('m', caller, at, path);
    else if (asks_in_earnest && !starts(path, "/usr/") && !strstr(path, "-packages/")) note_file('m', 0, at, path);
}

static int traced_open(uintptr_t caller, int at, const char *path, int flags, int mode) {
    int file = next_openat ? next_openat(at, path, flags, mode) : syscall(SYS_openat, at, path, flags, mode);
    if (file >= 0 && (flags & O_ACCMODE) != O_WRONLY && !(flags & (O_TRUNC | O_PATH))) note_file('r', caller, at, path);
    if (file >= 0 && (flags & O_ACCMODE) != O_RDONLY) note_file('w', caller, at, path);
    if (file < 0 && !(flags & O_CREAT)) note_missing(caller, at, path);
    return file;
}

/* Each hook has a name of its own in C, so that it cannot clash with what a header makes of the real one. */
#define HOOK(type, name, ...) type hook_##name(__VA_ARGS__) __asm__(#name); type hook_##name(__VA_ARGS__)
#define NEXT(name) static __typeof__(&hook_##name) next; if (!next) next = dlsym(RTLD_NEXT, #name)
#define MODE int mode = 0; if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) { \
    va_list more; va_start(more, flags); mode = va_arg(more, int); va_end(more); }

#define OPEN(name) HOOK(int, name, const char *path, int flags, ...) { \
    MODE return traced_open(CALLER, AT_FDCWD, path, flags, mode); }
#define OPENAT(name) HOOK(int, name, int at, const char *path, int flags, ...) { \
    MODE return traced_open(CALLER, at, path, flags, mode); }
OPEN(open) OPEN(open64) OPEN(__open_2) OPEN(__open64_2)
OPENAT(openat) OPENAT(openat64) OPENAT(__openat_2) OPENAT(__openat64_2)

#define FOPEN(name) HOOK(FILE *, name, const char *path, const char *how) { \
    NEXT(name); \
    FILE *file = next(path, how); \
    if (file && *how == 'r') note_file('r', CALLER, AT_FDCWD, path); \
    if (file && (*how != 'r' || strchr(how, '+'))) note_file('w', CALLER, AT_FDCWD, path); \
    if (!file && *how == 'r') note_missing(CALLER, AT_FDCWD, path); \
    return file; }
FOPEN(fopen) FOPEN(fopen64)

#define NOTED(name, kind, wanted, at, call, ...) HOOK(int, name, __VA_ARGS__) { \
    NEXT(name); \
    int failed = next call; \
    if (!failed && (wanted)) note_file(kind, CALLER, at, path); \
    if (failed && kind == 's') note_missing(CALLER, at, path); \
    return failed; }
NOTED(rename, 'w', 1, AT_FDCWD, (old, path), const char *old, const char *path)
NOTED(renameat, 'w', 1, at, (from, old, at, path), int from, const char *old, int at, const char *path)
NOTED(renameat2, 'w', 1, at, (from, old, at, path, how), int from, const char *old, int at, const char *path, int how)

/* When a build is up to date no compiler runs, but the build tool still looks at everything that it depends on. */
NOTED(stat, 's', build_tool, AT_FDCWD, (path, state), const char *path, void *state)
NOTED(stat64, 's', build_tool, AT_FDCWD, (path, state), const char *path, void *state)
NOTED(__xstat, 's', build_tool, AT_FDCWD, (version, path, state), int version, const char *path, void *state)
NOTED(__xstat64, 's', build_tool, AT_FDCWD, (version, path, state), int version, const char *path, void *state)

NOTED(eaccess, 's', 0, AT_FDCWD, (path, mode), const char *path, int mode)
NOTED(faccessat, 's', 0, at, (at, path, mode, flags), int at, const char *path, int mode, int flags)

/* Allocators call this one as they start, when `dlsym` could not allocate. */
HOOK(int, access, const char *path, int mode) {
    int failed = syscall(SYS_faccessat, AT_FDCWD, path, mode);
    if (failed) note_missing(CALLER, AT_FDCWD, path);
    return failed;
}

static char *lookup(const char *name) {
    size_t length = strlen(name);
    for (char **entry = environ; length && entry && *entry; entry++)
        if (!strncmp(*entry, name, length) && (*entry)[length] == '=') return *entry + length + 1;
    return NULL;
}

HOOK(char *, getenv, const char *name) {
    if (rank && !from_python(CALLER) && !repeated(mix(CALLER, name, strlen(name)))) {
        int saved = errno;
        append('e', CALLER, "", name, NULL);
        errno = saved;
    }
    return lookup(name);
}

static int find_python(struct dl_phdr_info *object, size_t size, void *inside) {
    for (int i = 0; i < object->dlpi_phnum; i++) {
        uintptr_t from = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr, to = from + object->dlpi_phdr[i].p_memsz;
        if (object->dlpi_phdr[i].p_type == PT_LOAD && from <= (uintptr_t)inside && (uintptr_t)inside < to)
            python_from = from, python_to = to;
    }
    return python_to != 0;
}

/* Called once by a rank, with any function of the interpreter. Returns 0 if the log cannot be written. */
int epgate_trace(const char *path, void *python) {
    int log = raw_open(path, O_WRONLY | O_APPEND);
    if (log < 0) return 0;
    close(log);
    dl_iterate_phdr(find_python, python);
    snprintf(log_path, sizeof log_path, "%s", path);
    rank = getpid();
    return 1;
}

static __attribute__((constructor)) void start(void) {
    int saved = errno;
    const char *path = lookup("EPGATE_TRACE"), *name = program_invocation_short_name;
    char program[PATH_MAX] = "";
    next_openat = dlsym(RTLD_NEXT, "openat64");
    if (path) {
        snprintf(log_path, sizeof log_path, "%s", path);
        build_tool = !strcmp(name, "make") || !strcmp(name, "gmake") || starts(name, "ninja") || !strcmp(name, "samu");
        asks_in_earnest = !build_tool && !starts(name, "python") && !strstr(name, "cmake");
        if (readlink("/proc/self/exe", program, sizeof program - 1) > 0) log_file('x', 0, AT_FDCWD, program);
    }
    errno = saved;
}
