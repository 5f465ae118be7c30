// What a launch costs when there is nothing to do: the floor under every small time.
extern "C" __global__ void nothing() {}
