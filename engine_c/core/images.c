/* Works out what the images of a sequence mean for its rows. */
#include "core/program.h"

bool check_images(const lb_sequence *sequence) {
    int end = 0;
    for (int i = 0; i < sequence->image_count; i++) {
        const lb_image image = sequence->images[i];
        REQUIRE(image.rows > 0 && image.columns > 0 && image.start >= end &&
                    (int64_t)image.rows * image.columns <= MAX_CONTEXT - image.start,
                "image %d cannot have %d by %d positions from %d on", i, image.rows, image.columns,
                image.start);
        end = image.start + image.rows * image.columns;
    }
    return true;
}

row_place place_at(const lb_sequence *sequence, int position) {
    row_place place = {.paged = position + 1, .draft_index = LB_NONE};
    int time = position;
    for (int i = 0; i < sequence->image_count && sequence->images[i].start <= position; i++) {
        const lb_image image = sequence->images[i];
        const int count = image.rows * image.columns;
        const int index = position - image.start;
        if (index >= count) {
            time -= count - imax(image.rows, image.columns);
            continue;
        }
        time -= index;
        place.rotary[LB_AXIS_Y] = index / image.columns;
        place.rotary[LB_AXIS_X] = index % image.columns;
        if (image.is_bidirectional) place.rest_of_image = count - 1 - index;
    }
    for (int axis = 0; axis < LB_AXIS_COUNT; axis++) place.rotary[axis] += time;
    return place;
}
