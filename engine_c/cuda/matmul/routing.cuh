/* Chooses each row's experts, and sorts the token-expert pairs by expert, so that each expert's
 * weights are read once a step. */
#pragma once

#include "cuda/matmul/matmul.cuh"

/* Returns a grouping of `ctx.rows` times `top_k` pairs, which sorts them when a kernel first asks.
 * If `routes` has no data, each row has every expert, in order. `route` is the op that fills
 * `routes` if that is yet to run, or else null. With `slot_of`, a group names its expert's slot
 * in the expert cache. */
RowGrouping by_expert(Call &ctx, Rows routes, int experts, int top_k, Call *route = nullptr,
                      const int *slot_of = nullptr);
