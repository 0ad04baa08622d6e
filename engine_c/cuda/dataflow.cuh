/* Follows values through the ops of a step. Buffers are reused, so a fusion must ask before it
 * leaves a value unwritten, or writes one earlier than its op would. */
#pragma once

#include <algorithm>

#include "cuda/threads.cuh"

inline bool reads(const lb_op &op, int buffer) {
    const bool is_input = std::count(op.in, op.in + LB_OPERANDS, buffer);
    return is_input || (updates_in_place(&op) && std::count(op.out, op.out + LB_OPERANDS, buffer));
}

inline bool writes(const lb_op &op, int buffer) {
    return std::count(op.out, op.out + LB_OPERANDS, buffer);
}

/* Returns the op before `op` that last wrote the buffer, or null if the step began later. */
inline const lb_op *producer_of(const step_plan &plan, const lb_op &op, int buffer) {
    for (const lb_op *earlier = &op; earlier > plan.first_op;)
        if (writes(*--earlier, buffer)) return earlier;
    return nullptr;
}

/* Says whether the value that a buffer holds after `op` is still needed. A step may be cut short
 * for a trace, so the outputs of its last op are. */
inline bool is_needed_after(const step_plan &plan, const lb_op &op, int buffer) {
    for (const lb_op *later = &op + 1; later < plan.end_op; later++) {
        if (reads(*later, buffer)) return true;
        if (writes(*later, buffer)) return false;
    }
    return writes(plan.end_op[-1], buffer);
}
