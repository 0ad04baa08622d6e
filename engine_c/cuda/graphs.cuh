/* Keeps the launches of small steps that recur as CUDA graphs. */
#pragma once

#include <array>
#include <map>
#include <tuple>

#include "cuda/step.cuh"

constexpr int MAX_GRAPH_ROWS = 2 * LB_MAX_DRAFTS; /* larger steps hide the cost of launching */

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

/* A set of weights is one allocation on the device, so one tensor tells whether it has moved. */
struct WeightsAddress {
    const lb_tensor *tensor;
    const void *data;
};

/* A program's graphs. Those of all of a GPU's programs share LB_GRAPH_BYTES. */
class GraphCache {
  public:
    ~GraphCache();

    /* Replays the step's graph if it has one or has earned one, and else launches its kernels. */
    void launch(Program &program, const Step &step);

  private:
    /* Times are counted in the GPU's small steps. */
    struct Entry {
        uint64_t last_seen = 0;
        uint64_t retry_at = 0; /* after there was no room for its graph */
        GraphExec graph;
        size_t bytes = 0;                    /* that the graph takes on the device */
        std::vector<WeightsAddress> weights; /* that the graph reads */
    };

    bool is_recent(const Entry &entry) const;
    void forget_old_shapes();
    void follow_knobs();
    void try_capture(Program &program, const Step &step, Entry &entry);
    bool make_room(size_t bytes);
    Entry *least_recently_used() const;
    void drop(Entry &entry);

    Gpu *gpu = nullptr; /* from the first step on */
    std::map<StepShape, Entry> entries;
    std::array<int, LB_KNOB_COUNT> knobs = {}; /* with which the graphs were captured */
};
