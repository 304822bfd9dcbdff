/* Holds the program's threads as their CUDA calls return, while CUPTI's state changes.
 *
 * CUPTI does not guard against calls that are under way: a graph launch that straddles cuptiFinalize runs
 * with freed buffers, and the GPU faults. Nor can a call be held as it begins, since CUPTI then writes to
 * freed memory. So every thread that launches graphs must be caught on its way out of some call.
 *
 * Nothing may wait for the agent while the gate is closed. */
#pragma once

#include "cupti_abi.h"

void gate_reset(void); /* Before each subscription. */
api_callback gate_on_cuda_call;

/* It must hear of the other calls only to close, and for a moment before. */
bool gate_must_always_hear(const char *function);

/* Waits until no call is under way and every thread that has launched a graph is held: for `patience_ms`
 * at most, and holding none for more than `max_hold_ms`. Returns whether those threads are held, which is
 * the part that CUPTI cannot do without. gate_open() must follow. */
bool gate_close(uint64_t patience_ms, uint64_t max_hold_ms);
void gate_open(void);
void gate_after_fork(void);

bool gate_saw_a_graph_made(void); /* Or changed, in any subscription. */
