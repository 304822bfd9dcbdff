/* What the stand-in driver offers the stand-in CUPTI and the test program. */
#pragma once

#include "cupti_abi.h"

enum {
    CALL_COUNT_DEVICES = 4,
    CALL_GET_DEVICE = 17,
    CALL_WAIT = 165,
    CALL_LAUNCH = 211,
    CALL_BEGIN_GRAPH = 300,
    CALL_END_GRAPH = 301,
    CALL_MAKE_GRAPH = 310,
    CALL_LAUNCH_GRAPH = 311
};

extern atomic_bool standin_gpu_is_stuck; /* CALL_WAIT does not return while it is. */
extern atomic_bool standin_kernel_persists, standin_graph_is_open;
extern atomic_uint standin_graphs_made;

/* Set while CUPTI is in the driver. It is told of each call as that returns. */
extern void (*_Atomic standin_hook)(uint32_t domain, uint32_t id);

int cuInit(unsigned flags);
void standin_call(uint32_t domain, uint32_t id);
