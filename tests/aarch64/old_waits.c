// Threads that block before the watch begins, so that the kernel tells only their stack pointer and address.
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER;
static volatile int sink;

// As C++'s futures and Rust's locks do. syscall() keeps its return address in a register.
__attribute__((noinline)) static void wait_for_result(void) {
    sink = (int)syscall(SYS_futex, &sink, FUTEX_WAIT, 0, NULL);
}

__attribute__((noinline)) static void wait_for_lock(void) {
    sink = pthread_mutex_lock(&held);
}

__attribute__((noinline)) static void wait_for_camera(void) {
    sink = poll(NULL, 0, -1);
}

static void *stage(void *wait) {
    ((void (*)(void))wait)();
    return NULL;
}

int main(void) {
    pthread_t thread;
    pthread_mutex_lock(&held);
    pthread_create(&thread, NULL, stage, wait_for_result);
    pthread_create(&thread, NULL, stage, wait_for_lock);
    pthread_create(&thread, NULL, stage, wait_for_camera);
    puts("ready");
    fflush(stdout);
    return pthread_join(thread, NULL);
}
