#pragma once

#include <functional>

// Does a stream's work at once. While the stream is captured, adds the work to its graph instead.
void RunOrCapture(void* stream, const std::function<void()>& work);
