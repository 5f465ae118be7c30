// Adam's update of every weight in one launch: a row of blocks for each tensor.
// The host folds the correction for the moments' start at zero into the rate.
struct Tensor {
  float* weights;
  const float* gradient;
  float* moments;  // the running means, and then the running mean squares
  long long size;
};
struct Tensors { Tensor each[TENSORS]; };

extern "C" __global__ void adam(Tensors tensors, const int* rate_bits) {
  const Tensor tensor = tensors.each[blockIdx.y];
  const float rate = __int_as_float(*rate_bits);  // it travels with the batch, among its integers
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < tensor.size; i += gridDim.x * blockDim.x) {
    const float gradient = tensor.gradient[i], weight = tensor.weights[i];
    float mean = tensor.moments[i], square = tensor.moments[tensor.size + i];
    mean += 0.1f * (gradient - mean), square += 0.001f * (gradient * gradient - square);
    tensor.moments[i] = mean, tensor.moments[tensor.size + i] = square;
    tensor.weights[i] = weight - rate * mean / (sqrtf(square) + 1e-8f);
  }
}
