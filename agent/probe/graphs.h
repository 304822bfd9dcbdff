/* Finds out, without CUPTI, whether the program is making CUDA graphs.
 *
 * CUPTI can crash a program that is making or destroying a graph as it attaches. A program that has lately
 * made none is unlikely to be. */
#pragma once

#include "cupti_abi.h"

enum graphs { GRAPHS_SETTLED, GRAPHS_CHANGING, GRAPHS_UNKNOWN };

/* Settled means that none has been begun for `quiet_ms`. It waits for as much of that as it has to. */
enum graphs watch_graphs(const struct driver *driver, uint64_t quiet_ms);

bool graph_begun_since_last_look(const struct driver *driver);
