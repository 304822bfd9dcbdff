#include "drain.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "link.h"
#include "process.h"

#ifndef SECOND_MS /* Tests shorten it. */
#define SECOND_MS 1000
#endif
#define QUIET_MS (1 * SECOND_MS)
#define UNATTENDED_QUIET_MS (5 * SECOND_MS)
#define DRAIN_PATIENCE_MS (10 * SECOND_MS)
#define TICK_MS 2
#define MAX_GPUS 64
#define LABEL "\"graph_"

struct gpu {
    int device;
    void *context, *event;
};

static bool tick_until(uint64_t deadline) {
    return !passed(deadline) && !exiting() && link_stays_quiet(TICK_MS);
}

/* The driver numbers a process's graphs as they are made. Every driver shows the number in a
 * drawing. 0 if it is not to be had. */
static uint64_t number_of_a_new_graph(const struct driver *driver) {
    char path[32], drawing[256] = "";
    void *graph;
    int fd = (int)syscall(SYS_memfd_create, "warpwatch", MFD_CLOEXEC);
    if (fd < 0)
        return 0;
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    if (driver->create_graph(&graph, 0) == RESULT_OK) {
        if (driver->draw_graph(graph, path, 0) != RESULT_OK || read(fd, drawing, sizeof drawing - 1) < 0)
            drawing[0] = '\0';
        driver->destroy_graph(graph);
    }
    close(fd);
    const char *label = strstr(drawing, LABEL), *digits = label ? label + strlen(LABEL) : "";
    return read_digits(&digits);
}

static bool begins_no_graph_for(const struct driver *driver, uint64_t ms) {
    uint64_t first = number_of_a_new_graph(driver);
    uint64_t deadline = deadline_in_ms(ms);
    while (first && tick_until(deadline))
        continue;
    return first && passed(deadline) && !exiting() && number_of_a_new_graph(driver) == first + 1;
}

/* Retaining a context that is not active would create it. */
static size_t retain_contexts(const struct driver *driver, struct gpu *gpus) {
    size_t retained = 0;
    int count = 0;
    driver->device_count(&count);
    for (int ordinal = 0; ordinal < count && retained < MAX_GPUS; ordinal++) {
        struct gpu *gpu = &gpus[retained];
        int active = 0;
        if (driver->device(&gpu->device, ordinal) == RESULT_OK)
            driver->primary_context_state(gpu->device, &(unsigned){0}, &active);
        retained += active && driver->retain_context(&gpu->context, gpu->device) == RESULT_OK;
    }
    return retained;
}

static bool record_event(const struct driver *driver, struct gpu *gpu) {
    return driver->set_context(gpu->context) == RESULT_OK &&
           driver->create_event(&gpu->event, EVENT_WITHOUT_TIMING) == RESULT_OK &&
           driver->record_context_event(gpu->context, gpu->event) == RESULT_OK;
}

static enum drain await_events(const struct driver *driver, struct gpu *gpus, size_t count) {
    for (size_t index = 0; index < count; index++)
        if (!record_event(driver, &gpus[index]))
            return MAY_DRAIN;
    uint64_t deadline = deadline_in_ms(DRAIN_PATIENCE_MS);
    for (size_t index = 0; index < count; index++) {
        int result;
        while ((result = driver->query_event(gpus[index].event)) == RESULT_NOT_READY)
            if (!tick_until(deadline))
                return NEVER_DRAINS;
        if (result != RESULT_OK)
            return MAY_DRAIN;
    }
    return count > 0 ? DRAINS : MAY_DRAIN;
}

enum drain look_for_drain(const struct driver *driver, bool unattended) {
    if (!driver->record_context_event)
        return MAY_DRAIN;
    /* Or a query of ours would invalidate a capture that the program begins while we wait. */
    if (driver->exchange_capture_mode(&(uint32_t){CAPTURE_MODE_RELAXED}) != RESULT_OK ||
        !begins_no_graph_for(driver, unattended ? UNATTENDED_QUIET_MS : QUIET_MS))
        return MAY_DRAIN;
    struct gpu gpus[MAX_GPUS] = {0};
    size_t count = retain_contexts(driver, gpus);
    enum drain found = await_events(driver, gpus, count);
    driver->set_context(NULL);
    for (size_t index = 0; index < count; index++) {
        if (gpus[index].event)
            driver->destroy_event(gpus[index].event);
        driver->release_context(gpus[index].device);
    }
    return found;
}
