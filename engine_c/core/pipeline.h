/* A pipeline: pipeline.c joins its stages, and flow.c takes a step through them. */
#pragma once

#include "core/micro_batches.h"
#include "core/program.h"

typedef struct {
    lb_program *program;
    lb_device *pinner; /* of its outbox, or NULL if that is plain memory */
    const lb_op *tail; /* if it takes micro-batches; else NULL */
    /* These describe the step in flight. */
    int started;                    /* micro-batches that are queued or done */
    void *marks[MAX_MICRO_BATCHES]; /* that a GPU reaches when it has sent each */
} stage;

struct lb_pipeline {
    stage *stages;
    int count; /* 0 once it has ended */
    int micro_batch_rows;
    micro_batches cut;

    bool is_pending;
    step_plan step; /* the last stage's, with the first stage's input vectors */
    lb_chain chain;
    float *vectors;
};

/* A GPU's work is queued, and a CPU's is done by the calling thread. */
static inline bool is_queued(const stage *s) { return s->program->device->backend->submit != NULL; }

/* Waits until no stage has work queued, and ignores their results. */
void drain_stages(lb_pipeline *pipeline);
