// What a launch costs when there is nothing to do: the floor under every small time.
extern "C" __global__ void nothing() {}

// In a trace, this sets one contender's launches apart from what comes before and after.
extern "C" __global__ void gpukit_mark() {}
