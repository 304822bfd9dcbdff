#include "session.h"

#include <string.h>

#include "gate.h"
#include "pool.h"
#include "process.h"

/* Before CUDA 12.6, attaching again after cuptiFinalize can crash a program that uses graphs. */
#define FIRST_VERSION_THAT_DETACHES 24
#define LAUNCH_PATIENCE_MS 5 /* Enough for calls that launch. Those that wait for the GPU may stay. */
#define DETACH_ATTEMPTS 3
#define DETACH_PATIENCE_MS 700
#define MAX_HOLD_MS 100
#define MAX_CALLBACK_ID 1024

/* Graphs are traced by node. Traced whole, one that was made before the attach crashes CUPTI. */
static const uint32_t KINDS[] = {KIND_RUNTIME, KIND_DRIVER, KIND_CONCURRENT_KERNEL,
                                 KIND_MEMCPY,  KIND_MEMSET, KIND_PEER_MEMCPY};

/* Frameworks make several of these for each launch. Recording them costs more than they do. */
static const char *const TRIVIAL_CALLS[] = {
    "cudaGetDevice_",           "cudaGetLastError_",
    "cudaPeekAtLastError_",     "cudaSetDevice_",
    "cudaDeviceGetAttribute_",  "cudaStreamIsCapturing_",
    "cudaStreamGetCaptureInfo", "cuCtxGetCurrent",
    "cuCtxSetCurrent",          "cuCtxGetDevice",
    "cuCtxPushCurrent",         "cuCtxPopCurrent",
    "cuDeviceGetAttribute",     "cuDevicePrimaryCtxGetState",
    "cuStreamIsCapturing",      "cuStreamGetCaptureInfo",
    "cuKernelGetAttribute",     "cuKernelGetName",
    "cuFuncGetAttribute",       "cuPointerGetAttribute",
    "cuKernelGetFunction",      "cuOccupancy",
};

static const struct cupti *cupti;
static void *subscriber;
static bool has_stayed;
static uint32_t detaches;

static bool is_trivial(const char *function) {
    for (size_t index = 0; index < COUNT(TRIVIAL_CALLS); index++)
        if (starts_with(function, TRIVIAL_CALLS[index]))
            return true;
    return false;
}

/* Each callback and each record makes a launch slower, so the window has only those that it needs. */
static void thin_out(uint32_t domain, int (*enable_record)(uint32_t id, uint8_t on)) {
    const char *name;
    for (uint32_t id = 1; id < MAX_CALLBACK_ID; id++) {
        if (cupti->callback_name(domain, id, &name) != RESULT_OK || !name)
            continue;
        if (!gate_must_always_hear(name))
            cupti->enable_callback(0, subscriber, domain, id);
        if (enable_record && is_trivial(name))
            enable_record(id, 0);
    }
}

static int enable_records(void) {
    int result;
    if ((result = cupti->set_thread_id_type(THREAD_IDS_OF_SYSTEM)) ||
        (result = cupti->register_clock(now_ns)) ||
        (result = cupti->register_buffers(pool_lend, pool_take_back)) ||
        (result = cupti->enable_and_dump(KIND_CONTEXT)))
        return result;
    for (size_t index = 0; index < COUNT(KINDS); index++)
        if ((result = cupti->enable(KINDS[index])))
            return result;
    thin_out(DOMAIN_RUNTIME, cupti->enable_runtime_call);
    thin_out(DOMAIN_DRIVER, cupti->enable_driver_call);
    return RESULT_OK;
}

static int hear_every_call(void) {
    int result;
    if ((result = cupti->enable_domain(1, subscriber, DOMAIN_RUNTIME)) ||
        (result = cupti->enable_domain(1, subscriber, DOMAIN_DRIVER)))
        return result;
    sleep_ms(LAUNCH_PATIENCE_MS); /* The gate knows nothing of calls that began before now. */
    return RESULT_OK;
}

static int start_recording(void) {
    int result = hear_every_call();
    if (result != RESULT_OK)
        return result;
    gate_close(LAUNCH_PATIENCE_MS, LAUNCH_PATIENCE_MS);
    result = enable_records();
    gate_open();
    return result;
}

struct refused session_start(const struct cupti *loaded) {
    cupti = loaded;
    gate_reset();
    /* Subscribing comes first: it is how CUPTI tells us that another profiler is at work. */
    int result = cupti->subscribe(&subscriber, gate_on_cuda_call, NULL);
    if (result != RESULT_OK) {
        subscriber = NULL;
        return (struct refused){result == RESULT_MULTIPLE_SUBSCRIBERS ? CUPTI_TAKEN : CUPTI_FAILED,
                                (uint32_t)result};
    }
    precede_exit_handlers();
    result = start_recording();
    precede_exit_handlers();
    return (struct refused){result == RESULT_OK ? ACCEPTED : CUPTI_FAILED, (uint32_t)result};
}

uint64_t session_collect(void) {
    size_t dropped = 0;
    hear_every_call();
    gate_close(LAUNCH_PATIENCE_MS, LAUNCH_PATIENCE_MS);
    cupti->flush(FLUSH_FORCED);
    cupti->dropped_records(NULL, 0, &dropped);
    gate_open();
    return dropped;
}

static void switch_off(void) {
    gate_close(LAUNCH_PATIENCE_MS, LAUNCH_PATIENCE_MS);
    for (size_t index = COUNT(KINDS); index-- > 0;)
        cupti->disable(KINDS[index]);
    cupti->disable(KIND_CONTEXT);
    cupti->flush(FLUSH_FORCED);
    cupti->dropped_records(NULL, 0, &(size_t){0});
    gate_open();
    cupti->unsubscribe(subscriber);
}

/* A graph that was made while CUPTI was in the process can fault the GPU once CUPTI has left. We see none
 * that is made between windows, so if CUPTI stays once, it stays for good. */
static bool may_finalize(void) {
    return cupti->version >= FIRST_VERSION_THAT_DETACHES && detaches < settings.max_detaches && !has_stayed &&
           !gate_saw_a_graph_made() && !exiting();
}

static bool finalize(void) {
    for (int attempt = 0; attempt < DETACH_ATTEMPTS && may_finalize(); attempt++) {
        bool held = gate_close(DETACH_PATIENCE_MS, MAX_HOLD_MS);
        /* Recording is left on, for only then does it wait for the GPU before it frees its buffers. */
        bool finalized = held && may_finalize() && cupti->finalize() == RESULT_OK;
        gate_open();
        if (held)
            return finalized;
        sleep_ms(MAX_HOLD_MS);
    }
    return false;
}

enum detachment session_detach(void) {
    if (!subscriber)
        return DETACHED;
    has_stayed = !finalize();
    if (has_stayed)
        switch_off();
    else
        detaches++;
    subscriber = NULL;
    pool_release(!has_stayed);
    return has_stayed ? RESIDENT : DETACHED;
}
