/* Stands in for libcupti. It aborts the program wherever the real one's rules are broken.
 *
 *   STANDIN_VERSION  what cuptiGetVersion says      STANDIN_TAKEN   another profiler has subscribed
 *   STANDIN_BROKEN   kernels cannot be traced       STANDIN_HOARDS  each record takes a whole buffer,
 *                                                                   kept until a forced flush
 *   STANDIN_RACES    the program makes a graph just as it is subscribed to
 */
#include "driver.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RECORD_BYTES 256
#define REQUIRE(rule) ((rule) ? (void)0 : (fputs("stand-in CUPTI: not " #rule "\n", stderr), abort()))
#define LOCKED for (bool once = !pthread_mutex_lock(&lock); once; once = pthread_mutex_unlock(&lock))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_int graph_launches_under_way;
static atomic_bool destroyed;
static uint32_t correlation;

static struct {
    api_callback *callback;
    buffer_request *request;
    buffer_return *give_back;
    uint64_t (*clock)(void);
    bool initialized, callbacks[3][1024], kinds[64], skips_get_device, made_graph, stopped_kernels,
        system_threads;
    char *kernel_name; /* Freed by cuptiFinalize, as the real names are. */
    size_t dropped, held;
    struct {
        uint8_t *data;
        size_t bytes, used;
    } buffers[1024];
} state;

static void destroy(void) {
    destroyed = true;
}

__attribute__((constructor)) static void load(void) {
    atexit(destroy);
}

static void return_buffers(void) {
    for (size_t index = 0; index < state.held; index++)
        state.give_back(NULL, 0, state.buffers[index].data, state.buffers[index].bytes,
                        state.buffers[index].used);
    state.held = 0;
}

static void add_record(const void *record, size_t bytes) {
    if (!state.held || getenv("STANDIN_HOARDS") ||
        state.buffers[state.held - 1].used == state.buffers[state.held - 1].bytes) {
        if (!getenv("STANDIN_HOARDS"))
            return_buffers();
        size_t max_records;
        state.request(&state.buffers[state.held].data, &state.buffers[state.held].bytes, &max_records);
        if (!state.buffers[state.held].data) {
            state.dropped++;
            return;
        }
        state.buffers[state.held++].used = 0;
    }
    memcpy(state.buffers[state.held - 1].data + state.buffers[state.held - 1].used, record, bytes);
    state.buffers[state.held - 1].used += RECORD_BYTES;
}

static void record_call(uint32_t domain, uint32_t id) {
    uint32_t kind = domain == DOMAIN_RUNTIME ? KIND_RUNTIME : KIND_DRIVER;
    uint64_t now = state.clock ? state.clock() : 0;
    uint32_t thread = state.system_threads ? (uint32_t)syscall(SYS_gettid) : 0;
    struct api_activity call = {kind, id, now, now + 100, 0, thread, ++correlation};
    struct kernel_activity kernel = {.kind = KIND_CONCURRENT_KERNEL,
                                     .start = now + 200,
                                     .end = now + 900,
                                     .stream = 7,
                                     .grid = {4, 2, 1},
                                     .block = {32, 1, 1},
                                     .registers = 16,
                                     .correlation = correlation,
                                     .name = state.kernel_name};
    if (state.kinds[kind] && !(id == CALL_GET_DEVICE && state.skips_get_device))
        add_record(&call, sizeof call);
    if (state.kinds[KIND_CONCURRENT_KERNEL] && id == CALL_LAUNCH)
        add_record(&kernel, sizeof kernel);
}

static const char *name_of(uint32_t id) {
    switch (id) {
    case CALL_GET_DEVICE:
        return "cudaGetDevice_v3020";
    case CALL_WAIT:
        return "cudaDeviceSynchronize_v3020";
    case CALL_LAUNCH:
        return "cudaLaunchKernel_v7000";
    case CALL_BEGIN_GRAPH:
        return "cudaStreamBeginCapture_v10000";
    case CALL_END_GRAPH:
        return "cudaStreamEndCapture_v10000";
    case CALL_MAKE_GRAPH:
        return "cudaGraphInstantiate_v12000";
    case CALL_LAUNCH_GRAPH:
        return "cudaGraphLaunch_v10000";
    }
    return NULL;
}

static void call_back(uint32_t domain, uint32_t id, uint32_t site) {
    api_callback *callback = NULL;
    LOCKED {
        callback = state.callbacks[domain][id] ? state.callback : NULL;
    }
    if (callback)
        callback(NULL, domain, id, &(struct callback_data){site, name_of(id)});
}

static void on_call(uint32_t domain, uint32_t id) {
    bool traced = false;
    call_back(domain, id, 0);
    LOCKED {
        record_call(domain, id);
        traced = id == CALL_LAUNCH_GRAPH && state.kinds[KIND_CONCURRENT_KERNEL];
        state.made_graph |= id == CALL_MAKE_GRAPH;
        graph_launches_under_way += traced;
    }
    if (id == CALL_LAUNCH) {
        call_back(DOMAIN_DRIVER, id, 0);
        call_back(DOMAIN_DRIVER, id, SITE_EXIT);
    }
    if (id == CALL_LAUNCH_GRAPH)
        sleep_ms(1);
    while (id == CALL_WAIT && standin_gpu_is_stuck)
        sleep_ms(1);
    graph_launches_under_way -= traced;
    call_back(domain, id, SITE_EXIT);
}

int cuptiGetVersion(uint32_t *version) {
    *version = getenv("STANDIN_VERSION") ? (uint32_t)atoi(getenv("STANDIN_VERSION")) : 130001;
    return RESULT_OK;
}

int cuptiGetThreadIdType(uint32_t *type) {
    *type = 0;
    LOCKED {
        REQUIRE(!standin_kernel_persists);
        state.initialized = true;
    }
    return RESULT_OK;
}

int cuptiSubscribe(void **subscriber, api_callback *callback, void *user) {
    (void)user;
    if (getenv("STANDIN_TAKEN"))
        return RESULT_MULTIPLE_SUBSCRIBERS;
    LOCKED {
        REQUIRE(!state.callback && state.initialized);
        state.callback = callback;
        state.made_graph = getenv("STANDIN_RACES");
        standin_graphs_made += state.made_graph;
        state.kernel_name = state.kernel_name ? state.kernel_name : strdup("_ZN4demo5scaleIfEEvPT_");
    }
    standin_hook = on_call;
    *subscriber = &state;
    return RESULT_OK;
}

/* Whatever changes CUPTI's state is for its subscriber alone, and not after exit has destroyed it. */
#define AS_SUBSCRIBER(...)                                                                                   \
    LOCKED {                                                                                                 \
        REQUIRE(state.callback && !destroyed);                                                               \
        __VA_ARGS__;                                                                                         \
    }                                                                                                        \
    return RESULT_OK

int cuptiEnableDomain(uint32_t on, void *subscriber, uint32_t domain) {
    REQUIRE(subscriber == &state);
    REQUIRE(on); /* The real one loses track of the calls under way. */
    AS_SUBSCRIBER(memset(state.callbacks[domain], on, sizeof state.callbacks[domain]));
}

int cuptiEnableCallback(uint32_t on, void *subscriber, uint32_t domain, uint32_t id) {
    REQUIRE(subscriber == &state);
    AS_SUBSCRIBER(REQUIRE(on || !state.stopped_kernels); state.callbacks[domain][id] = on);
}

int cuptiSetThreadIdType(uint32_t type) {
    AS_SUBSCRIBER(state.system_threads = type == THREAD_IDS_OF_SYSTEM);
}

int cuptiActivityRegisterTimestampCallback(uint64_t (*clock)(void)) {
    AS_SUBSCRIBER(state.clock = clock);
}

int cuptiActivityRegisterCallbacks(buffer_request *request, buffer_return *give_back) {
    AS_SUBSCRIBER(state.request = request, state.give_back = give_back);
}

int cuptiActivityEnable(uint32_t kind) {
    if (kind == KIND_CONCURRENT_KERNEL && getenv("STANDIN_BROKEN"))
        return 35;
    AS_SUBSCRIBER(state.kinds[kind] = true);
}

int cuptiActivityEnableAndDump(uint32_t kind) {
    struct context_activity context = {.kind = kind, .context = 1, .default_stream = 7};
    AS_SUBSCRIBER(state.kinds[kind] = true, add_record(&context, sizeof context));
}

int cuptiActivityEnableRuntimeApi(uint32_t id, uint8_t on) {
    AS_SUBSCRIBER(state.skips_get_device = id == CALL_GET_DEVICE && !on);
}

int cuptiActivityDisable(uint32_t kind) {
    AS_SUBSCRIBER(REQUIRE(kind != KIND_CONCURRENT_KERNEL || !state.held);
                  state.kinds[kind] = false, state.stopped_kernels |= kind == KIND_CONCURRENT_KERNEL);
}

int cuptiActivityFlushAll(uint32_t flags) {
    AS_SUBSCRIBER(REQUIRE(flags != FLUSH_FORCED || !(state.kinds[KIND_RUNTIME] || state.kinds[KIND_DRIVER]));
                  if (flags == FLUSH_FORCED || !getenv("STANDIN_HOARDS")) return_buffers());
}

int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *dropped) {
    REQUIRE(!context && !stream);
    AS_SUBSCRIBER(*dropped = state.dropped, state.dropped = 0);
}

int cuptiActivityGetNextRecord(uint8_t *buffer, size_t used_bytes, uint8_t **record) {
    REQUIRE(!destroyed);
    *record = *record ? *record + RECORD_BYTES : buffer;
    return *record < buffer + used_bytes ? RESULT_OK : 12;
}

int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char **name) {
    *name = domain == DOMAIN_RUNTIME ? name_of(id) : NULL;
    return *name ? RESULT_OK : 1;
}

int cuptiFinalize(void) {
    standin_hook = NULL;
    LOCKED {
        REQUIRE(state.callback && !destroyed && graph_launches_under_way == 0 && !state.made_graph);
        REQUIRE(!state.stopped_kernels);
        free(state.kernel_name);
        memset(&state, 0, sizeof state);
    }
    return RESULT_OK;
}

/* For the test program. */
bool standin_recording(void) {
    bool recording = false;
    LOCKED {
        for (size_t kind = 0; kind < COUNT(state.kinds); kind++)
            recording |= state.kinds[kind];
    }
    return recording;
}
