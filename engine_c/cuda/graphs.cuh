/* Keeps the launches of small steps as CUDA graphs. */
#pragma once

#include <map>
#include <tuple>

#include "cuda/step.cuh"

/* Steps of one shape launch the same kernels with the same arguments. */
struct StepShape {
    const lb_op *first_op, *end_op;
    int rows, outputs, sequences;
    bool has_drafts, is_commit;

    auto fields() const {
        return std::tie(first_op, end_op, rows, outputs, sequences, has_drafts, is_commit);
    }
    bool operator<(const StepShape &other) const { return fields() < other.fields(); }
};

using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

struct Timeline;

/* Returns the step's launches as a CUDA graph, or null if there is no memory for one. */
GraphExec capture(Program &program, const Step &step, Timeline *timeline = nullptr);

class GraphCache {
  public:
    void launch(Program &program, const Step &step);

  private:
    std::map<StepShape, GraphExec> graphs;
    std::vector<uintptr_t> captured_with; /* the weights' addresses and the knobs */
};
