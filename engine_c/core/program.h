/* What the core's files share about programs and their steps. */
#pragma once

#include "core/backend.h"

bool validate_program(const lb_device *device, const lb_program_spec *spec);

/* Fails unless the program can take a call now. */
bool check_idle(const lb_program *program);

/* Validates a batch that has no links. The plan lasts until the program plans another. */
bool plan_step(lb_program *program, const lb_batch *batch, lb_results results, step_plan *step);

bool check_images(const lb_sequence *sequence);

/* Returns the place of a plain row. Its `rest_of_image` may reach beyond the step. */
row_place place_at(const lb_sequence *sequence, int position);

/* Starts a planned step, and waits for it. */
bool run_step(lb_program *program, const step_plan *step);

/* Copies out the buffer of the LB_OUTPUT that ended the step, if `vectors` is not NULL. */
bool download_vectors(const lb_program *program, const step_plan *step, float *vectors);

/* Validates the links of a batch whose own step is valid. */
bool check_chain(const lb_program *program, const lb_batch *batch);

/* Calls `action` for the step and then for each link, until one fails. */
bool for_each_link(lb_program *program, step_plan step, lb_chain chain, step_action *action);

bool has_pending_step(const lb_pipeline *pipeline);

/* Abandons a pending step, frees the memory between the stages, and lets go of them. */
void end_pipeline(lb_pipeline *pipeline);
