/* Describes a step as kernels see it. All that varies between steps of one shape lies in device
 * memory, at addresses that depend on the shape alone, so that a CUDA graph of its launches can be
 * replayed.
 */
#pragma once

#include "cuda/attention/schedule.cuh"
#include "cuda/recurrent/scan.cuh"

struct Step {
    step_plan plan;             /* its arrays are the device's, and all its sequences have rows */
    const Scan *scans;          /* by sequence */
    const Schedule *schedules;  /* by kind of attention */
    const int *draft_indices;   /* by row, in a commit; else null */
    const float *const *inputs; /* where the address of the input vectors lies */
    int sequence_count;
    bool has_drafts;
};

struct Program;

Step upload_step(Program &program, const step_plan &plan, const int *draft_indices);
