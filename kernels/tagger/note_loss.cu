// One warp adds up the batch's losses and stores the sum under the step's number. The history stays
// on the device, so that training never has to stop for the host to read a loss.
extern "C" __global__ void note_loss(const float* loss, int batch, const int* step, float* history) {
  float sum = 0;
  for (int b = threadIdx.x; b < batch; b += 32) sum += loss[b];
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (threadIdx.x == 0) history[*step] = sum;
}
