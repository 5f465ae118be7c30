// This is Adam's update of every weight in one launch, with a row of blocks for each tensor.
// The moments start at zero, and the host folds the correction for that into the rate.
struct Tensor {
  float* weights;
  const float* gradient;
  float* moments;  // The running means come first, and then the running mean squares.
  long long size;
};
struct Tensors { Tensor each[TENSORS]; };

extern "C" __global__ void adam(Tensors tensors, const int* rate_bits) {
  const Tensor tensor = tensors.each[blockIdx.y];
  const float rate = __int_as_float(*rate_bits);  // The rate travels with the batch, among its integers.
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < tensor.size; i += gridDim.x * blockDim.x) {
    const float gradient = tensor.gradient[i];
    const float weight = tensor.weights[i];
    float mean = tensor.moments[i];
    float square = tensor.moments[tensor.size + i];
    mean += 0.1f * (gradient - mean);
    square += 0.001f * (gradient * gradient - square);
    tensor.moments[i] = mean;
    tensor.moments[tensor.size + i] = square;
    tensor.weights[i] = weight - rate * mean / (sqrtf(square) + 1e-8f);
  }
}
