/* Finds out whether the work that the program has queued on its GPUs comes to an end.
 *
 * To attach, CUPTI stops all launches until the GPU is idle, which deadlocks a persistent kernel. An event
 * recorded on the whole context answers the question and holds up nothing. But it would invalidate a graph
 * capture in progress, so the program's graphs must have settled. */
#pragma once

#include "cupti_abi.h"

enum drain { DRAINS, NEVER_DRAINS, MAY_DRAIN };

enum drain look_for_drain(const struct driver *driver);
