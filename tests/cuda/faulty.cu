// Has every fault that machine_code.py looks for.
extern "C" __global__ void scale_kernel(float* x, int n) {
  float spilled[512];
  for (int i = 0; i < n; ++i) spilled[i] = x[i * n];
  __syncthreads();
  spilled[n] = x[n];
  __syncthreads();
  x[threadIdx.x] = spilled[threadIdx.x] * x[0] + x[1];
}
