#include "core/common.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local lb_status last_code;
static _Thread_local char last_message[256];

lb_status lb_error_code(void) { return last_code; }

const char *lb_error(void) { return last_message; }

__attribute__((format(printf, 2, 0))) static void record(lb_status code, const char *format,
                                                         va_list arguments) {
    last_code = code;
    vsnprintf(last_message, sizeof last_message, format, arguments);
}

bool fail_with(lb_status code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(code, format, arguments);
    va_end(arguments);
    return false;
}

bool fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    record(LB_BAD_ARGUMENT, format, arguments);
    va_end(arguments);
    return false;
}

void *new_array(size_t count, size_t size) {
    void *array = calloc(count ? count : 1, size);
    if (!array) fail_with(LB_OUT_OF_MEMORY, "out of memory");
    return array;
}
