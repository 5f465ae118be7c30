// A launch with nothing to do shows the floor under every small time.
extern "C" __global__ void nothing() {}

// In a trace, this sets one contender's launches apart from what comes before and after.
extern "C" __global__ void gpukit_mark() {}
