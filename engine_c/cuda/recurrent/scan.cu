#include "cuda/recurrent/scan.cuh"

#include <vector>

namespace {

struct Node {
    int size = 1; /* of its subtree */
    int children = 0;
    const Node *largest_child = nullptr;
    int place = -1;     /* in the scan */
    int next_place = 0; /* of its next child */
    int fork_level = 0; /* at which its children would keep its state */
};

ScanRow scan_row_of(const step_plan &plan, int row, ScanMoves moves) {
    ScanRow scan_row = {{}, plan.rows[row].position, plan.places[row].draft_index, moves};
    for (int &ancestor : scan_row.lineage) {
        ancestor = row;
        if (row != LB_NONE) row = plan.rows[row].parent;
    }
    return scan_row;
}

} // namespace

Scan plan_scan(Arena &arena, const step_plan &plan, int first, int end) {
    Scan scan = {};
    scan.first_row = first;
    scan.length = end - first;
    scan.first_position = plan.rows[first].position;
    scan.slot = sequence_of(&plan, first)->slot;

    Node stored; /* The stored state is the parent of the rows that have none. */
    std::vector<Node> nodes(scan.length);
    const auto parent_of = [&](int row) -> Node & {
        const int parent = plan.rows[row].parent;
        return parent == LB_NONE ? stored : nodes[parent - first];
    };
    for (int row = end - 1; row >= first; row--) {
        const Node &node = nodes[row - first];
        Node &parent = parent_of(row);
        parent.size += node.size;
        parent.children++;
        if (!parent.largest_child || node.size > parent.largest_child->size)
            parent.largest_child = &node;
        if (plan.places[row].draft_index == LB_NONE) scan.plain_rows++;
        else scan.first_draft = plan.places[row].draft_index;
    }

    const auto scan_rows = arena.take<ScanRow>(scan.length);
    scan.scan_rows = scan_rows.device;
    for (int row = first; row < end; row++) {
        Node &node = nodes[row - first];
        Node &parent = parent_of(row);
        if (&node == parent.largest_child) {
            node.place = parent.place + parent.size - node.size;
            node.fork_level = parent.fork_level;
        } else {
            node.place = parent.next_place;
            node.fork_level = parent.fork_level + 1;
            parent.next_place += node.size;
        }
        node.next_place = node.place + 1;

        ScanMoves moves;
        moves.fork_level = (int8_t)(parent.children > 1 ? parent.fork_level : LB_NONE);
        moves.is_first_child = node.place == parent.place + 1;
        moves.is_last_plain = row == first + scan.plain_rows - 1;
        scan_rows.host[node.place] = scan_row_of(plan, row, moves);

        const int position = plan.rows[row].position;
        scan.last_position = imax(scan.last_position, position);
        if (position - scan.first_position < MAX_TAPS - 1)
            scan.shallow_end = imax(scan.shallow_end, node.place + 1);
    }
    return scan;
}
