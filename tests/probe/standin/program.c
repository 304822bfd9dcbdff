/* A CUDA program for the stand-ins. It takes commands on stdin, answers each with a line, and exits at the
 * end. */
#include "driver.h"
#include "nvtx_abi.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wchar.h>

#define CORE(slot, returned, ...) ((returned(*)(__VA_ARGS__))functions[MODULE_CORE][slot])
#define DOMAINS(slot, returned, ...) ((returned(*)(__VA_ARGS__))functions[MODULE_DOMAINS][slot])

static nvtx_function functions[6][16], *slots[6][16];
static const void *domain;
static struct event_attributes registered = {.size = sizeof registered, .message_type = MESSAGE_REGISTERED};
static atomic_bool ending;
static pthread_t workers[64];
static size_t worker_count;
static int own_sockets[2];

static int module_table(uint32_t module, nvtx_function ***table, unsigned *count) {
    for (*count = 0; *count < 16; ++*count)
        slots[module][*count] = &functions[module][*count];
    *table = slots[module];
    return 1;
}

static const void *export_table(uint32_t id) {
    static const struct nvtx_callbacks callbacks = {sizeof callbacks, module_table};
    return id == EXPORT_CALLBACKS ? &callbacks : NULL;
}

static void start_nvtx(void) {
    int (*initialize)(nvtx_export_table *) =
        dlsym(dlopen(getenv("NVTX_INJECTION64_PATH"), RTLD_NOW), "InitializeInjectionNvtx2");
    initialize(export_table);
    domain = DOMAINS(SLOT_CREATE_DOMAIN_A, const void *, const char *)("pipeline");
    registered.message = DOMAINS(SLOT_REGISTER_A, const void *, const void *, const char *)(domain, "infer");
}

static void iterate(void) {
    uint64_t frame = CORE(SLOT_START_W, uint64_t, const wchar_t *)(L"fr\u00e4me \U0001f39e");
    CORE(SLOT_PUSH_A, int, const char *)("step");
    DOMAINS(SLOT_DOMAIN_PUSH, int, const void *, const void *)(domain, &registered);
    standin_call(DOMAIN_RUNTIME, CALL_GET_DEVICE);
    standin_call(DOMAIN_RUNTIME, CALL_LAUNCH);
    DOMAINS(SLOT_DOMAIN_POP, int, const void *)(domain);
    CORE(SLOT_POP, int, void)();
    CORE(SLOT_END, void, uint64_t)(frame);
}

static void *work(void *unused) {
    CORE(SLOT_NAME_THREAD_A, void, uint32_t, const char *)((uint32_t)syscall(SYS_gettid), "worker");
    for (; !ending; sleep_ms(2))
        iterate();
    return unused;
}

static void *replay(void *unused) {
    while (!ending)
        standin_call(DOMAIN_RUNTIME, CALL_LAUNCH_GRAPH);
    return unused;
}

static void *wait_for_gpu(void *unused) {
    standin_call(DOMAIN_RUNTIME, CALL_WAIT);
    return unused;
}

static bool cupti_records(void) {
    bool (*recording)(void) =
        standin_hook ? dlsym(dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD), "standin_recording") : NULL;
    return recording && recording();
}

static int count_sockets(void) {
    int sockets = 0, type;
    for (int fd = 3; fd < 64; fd++)
        sockets += getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) == 0;
    return sockets;
}

/* The child uses NVTX, and exits with the number of sockets that it was left with. */
static int fork_child(void) {
    int status;
    if (fork() == 0) {
        CORE(SLOT_PUSH_A, int, const char *)("child");
        _exit(count_sockets());
    }
    wait(&status);
    return status;
}

/* Closes everything, as daemons do, and takes the lowest numbers for sockets of its own. */
static int reuse_descriptors(void) {
    for (int fd = 3; fd < 64; fd++)
        close(fd);
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, own_sockets);
    return write(own_sockets[0], "a", 1) + write(own_sockets[1], "b", 1) != 2;
}

static int descriptors_were_touched(void) {
    char got[8];
    return read(own_sockets[0], got, sizeof got) != 1 || read(own_sockets[1], got, sizeof got) != 1;
}

/* With every thread of ours blocking it, the signal would kill us if the probe's thread took it. */
static int signal_self(void) {
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &one, NULL);
    kill(getpid(), SIGUSR1);
    return sigwaitinfo(&one, NULL) != SIGUSR1;
}

static void misuse_nvtx(void) {
    struct event_attributes rubbish = {
        .size = sizeof rubbish, .message_type = MESSAGE_REGISTERED, .message = "x"};
    CORE(SLOT_PUSH_A, int, const char *)(NULL);
    CORE(SLOT_PUSH_EX, int, const void *)(NULL);
    DOMAINS(SLOT_DOMAIN_PUSH, int, const void *, const void *)((void *)16, &rubbish);
    for (int extra = 0; extra < 5; extra++)
        CORE(SLOT_POP, int, void)();
}

/* Long names fill the log far faster than it can be sent. */
static void flood_nvtx(void) {
    static char name[8192];
    memset(name, 'n', sizeof name - 1);
    CORE(SLOT_PUSH_A, int, const char *)(name);
    CORE(SLOT_POP, int, void)();
}

static void register_new_string(void) {
    static int number;
    char text[1024];
    snprintf(text, sizeof text, "%01000d", number++);
    DOMAINS(SLOT_REGISTER_A, const void *, const void *, const char *)(domain, text);
}

static int obey(const char *command) {
#define IS(name) (strcmp(command, name) == 0)
    if (IS("worker"))
        return pthread_create(&workers[worker_count++], NULL, work, NULL);
    if (IS("replayer"))
        return pthread_create(&workers[worker_count++], NULL, replay, NULL);
    if (IS("make-graph") || IS("launch-graph"))
        standin_call(DOMAIN_RUNTIME, IS("make-graph") ? CALL_MAKE_GRAPH : CALL_LAUNCH_GRAPH);
    if (IS("begin-graph") || IS("end-graph"))
        standin_call(DOMAIN_RUNTIME, IS("begin-graph") ? CALL_BEGIN_GRAPH : CALL_END_GRAPH);
    if (IS("stick") || IS("unstick"))
        standin_gpu_is_stuck = IS("stick");
    if (IS("stick"))
        return pthread_create(&workers[worker_count++], NULL, wait_for_gpu, NULL);
    if (IS("persist") || IS("desist"))
        standin_kernel_persists = IS("persist");
    if (IS("open-graphs") || IS("settle"))
        standin_graph_is_open = IS("open-graphs");
    if (IS("nccl"))
        return !dlopen("libnccl.so.2", RTLD_NOW);
    if (IS("state"))
        return cupti_records() ? 2 : standin_hook != NULL;
    if (IS("fork"))
        return fork_child();
    if (IS("exec"))
        return execlp("cat", "cat", NULL);
    if (IS("become-another"))
        return execl("/proc/self/exe", "another", NULL);
    if (IS("reuse"))
        return reuse_descriptors();
    if (IS("touched"))
        return descriptors_were_touched();
    if (IS("signal"))
        return signal_self();
    if (IS("launch"))
        standin_call(DOMAIN_RUNTIME, CALL_LAUNCH);
    if (IS("misuse"))
        misuse_nvtx();
    if (IS("flood"))
        flood_nvtx();
    if (IS("register"))
        register_new_string();
    return 0;
}

int main(void) {
    char command[32];
    start_nvtx();
    if (getenv("STANDIN_UID") && setuid((uid_t)atoi(getenv("STANDIN_UID"))) != 0)
        return 1;
    if (cuInit(0) != 0)
        return 1;
    for (int times; scanf("%31s %d", command, &times) == 2; fflush(stdout)) {
        int answer = 0;
        while (times-- > 0)
            answer |= obey(command);
        printf("%d\n", answer);
    }
    ending = true;
    while (worker_count > 0)
        pthread_join(workers[--worker_count], NULL);
    return 0;
}
